"""Pictures, the vision towers that encode them, and their cache."""
