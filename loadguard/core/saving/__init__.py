"""Saving: what a model has to write, and how the files take the place of an older save all at once."""
