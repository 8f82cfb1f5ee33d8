"""Recipes: recording the torch calls that a constructor makes on meta, and replaying them."""
