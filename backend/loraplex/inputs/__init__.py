"""Turns a request into tokens: chats, chunks, pictures and grammars."""
