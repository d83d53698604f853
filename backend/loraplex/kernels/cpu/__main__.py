"""Compiles the CPU kernels into their cache."""

from loraplex.kernels.cpu.backend import CpuKernels
from loraplex.kernels.probe import check_kernels

check_kernels(CpuKernels(1), 1, 1, 16)
