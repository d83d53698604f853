"""Tensor parallelism: the processes of the other ranks, and sums across them."""
