"""`loraplex batch`. Start at command.py."""
