"""Running model code that was written for an earlier transformers. docs/custom-code.md has the rules."""
