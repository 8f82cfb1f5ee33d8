"""The mechanisms. They know torch, and never transformers or diffusers."""
