"""CPU kernels: Numba, with explicit vectors, on torch's OpenMP threads."""
