"""Reads an answer as events: thinking, text and tool calls. Start at reader.py."""
