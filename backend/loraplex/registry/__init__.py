"""Where adapters are stored: a folder or a bucket, with versions and aliases. It needs no torch."""
