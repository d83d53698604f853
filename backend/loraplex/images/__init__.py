"""Pictures: from the bytes of a request to the rows that stand for them in the decoder."""
