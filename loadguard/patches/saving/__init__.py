"""The patches of `save_pretrained`. Each library's file has the one wrapper, which calls the steps that are on."""
