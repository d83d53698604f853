"""The gateway's routes that change adapters. Only `serve` has them, as it shares their storage."""
