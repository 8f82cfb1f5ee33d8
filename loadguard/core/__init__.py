"""The mechanisms. They know torch, and no other library. There are four concepts:

- A *slot* is a place where a model holds a tensor. It is *unfilled* if that is on meta or in marked memory.
- A *recipe* is the recorded calls that give a tensor its value.
- A *repair* notes a model's slots and ties before a load. Afterwards it ties, fills, and raises or defers.
- A *patch*, in `loadguard.patches`, tells a repair when a library's load starts and ends, and what it may do.

Imports point one way: patches, loading, model, recording, and then the modules in this folder.
"""
