"""Errors, paths, settings and threads, which every other layer uses."""
