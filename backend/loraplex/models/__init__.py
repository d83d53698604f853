"""The base model: its files, its decoder, and choosing tokens from its logits."""
