"""Finds adapters by name, and keeps them in host memory."""
