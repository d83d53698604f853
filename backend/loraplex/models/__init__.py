"""The Model protocol, and the models that implement it."""
