"""Puts the model on its device or, with tensor parallelism, on one process for each device."""
