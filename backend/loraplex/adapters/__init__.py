"""Finds, reads and checks adapter folders, and keeps them in host memory."""
