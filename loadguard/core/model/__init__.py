"""Slots: finding a model's tensors and ties, telling which have no value, and filling them."""
