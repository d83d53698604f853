"""Compiles the CPU kernels into their cache."""

import numpy as np

from loraplex.kernels.cpu import compiler
from loraplex.kernels.cpu.linking import RoutineCompiler


def main() -> None:
    compiler.ROUTINE_OPTIONS["pipeline_class"] = RoutineCompiler
    from loraplex.kernels.cpu.backend import CpuKernels  # which defines the routines
    from loraplex.kernels.cpu.sampling import sample
    from loraplex.kernels.probe import check_kernels

    sample(np.zeros((1, 1), np.float32), np.ones((1, 3)), 1)
    check_kernels(CpuKernels(1), 1, 1, 16)


with compiler.cache_lock():
    main()
