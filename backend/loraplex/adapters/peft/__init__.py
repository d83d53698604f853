"""Reads and checks the files that PEFT saves."""
