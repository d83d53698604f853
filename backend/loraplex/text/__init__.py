"""Tokenizers, chat templates and their sandbox, and detokenising."""
