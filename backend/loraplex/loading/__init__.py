"""The hub, checkpoint files, and the formats of the weights in them."""
