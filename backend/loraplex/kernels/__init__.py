"""The decoder's operations, behind one interface, on the CPU and on GPUs."""
