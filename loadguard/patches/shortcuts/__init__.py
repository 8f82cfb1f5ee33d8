"""Steps of the libraries done faster, with the same outcome. What they save pays for our checks.

A shortcut runs only on tested versions, and only in a meta build or a guarded load. Every load is right without it.
"""
