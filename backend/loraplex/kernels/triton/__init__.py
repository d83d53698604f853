"""GPU kernels in Triton-lang."""
