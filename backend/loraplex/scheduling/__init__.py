"""Decides what each step computes and who holds which pages. Plain Python, with no tensors."""
