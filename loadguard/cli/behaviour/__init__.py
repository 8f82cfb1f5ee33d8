"""What a loaded model does: its outputs for fixed inputs, and the settings that its tensors do not show."""
