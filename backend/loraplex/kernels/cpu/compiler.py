"""How the CPU kernels are compiled, cached and spread over threads."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch  # noqa: F401  (loads the OpenMP runtime that `parallel` calls)
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

from loraplex.cache import cache_root
from loraplex.errors import LoraplexError

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_OPAQUE = ir.IntType(8).as_pointer()

# Without reference counts threads share arrays for free, but no kernel can allocate one.
# NaN and infinity keep their meaning, so that a broken adapter shows in its logits.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}


def _cache_folder() -> str:
    """Named after all the kernels' sources, because Numba checks only a function's own file."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "layout.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    return str(cache_root() / f"kernels-{digest}")


def _link_openmp() -> None:
    try:
        address = ctypes.cast(ctypes.CDLL(None).GOMP_parallel, ctypes.c_void_p).value
    except AttributeError:
        raise LoraplexError("the CPU kernels need a build of torch that uses OpenMP") from None
    binding.add_symbol("GOMP_parallel", address)


_CACHE_FOLDER = _cache_folder()
_link_openmp()


def compile_apart(module: str) -> None:
    """On a first start, has another process run that module, which fills the cache.

    LLVM would leave 200 MB in this one for good. If it fails, the kernels compile here after all.
    """
    with contextlib.suppress(OSError), open(f"{_CACHE_FOLDER}.lock", "w") as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_EX)  # instances start together
        if not any(Path(_CACHE_FOLDER).glob("*/program.run-*.nbc")):
            env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            subprocess.run([sys.executable, "-P", "-m", module], env=env, capture_output=True)


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL, and is cached outside the package."""
    # Numba reads this global as it wraps a function. Other users of Numba get it back.
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    finally:
        numba.config.CACHE_DIR = previous


def routine(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def inlined(function: Callable[..., Any]) -> Any:
    """A short routine. Numba optimises all that a routine calls again, which this one spares it."""
    return numba.njit(function, inline="always", **_OPTIONS)


def parallel(function: Callable[..., None]) -> Any:
    """Turns `f(task, *args)` into `f(threads, num_tasks, args)`, which runs every task.

    Threads take the next task as they come free. They are torch's own: with Numba's `prange`
    a second pool would spin against the first.
    """
    task: Any = function if is_jitted(function) else routine(function)

    @intrinsic
    def launch(typing: Any, threads: Any, num_tasks: Any, args: Any) -> Any:
        task_types = (types.int64, *(types.unliteral(arg) for arg in args))
        task.compile(task_types)
        compiled = task.overloads[task_types]
        signature = types.void(types.int64, types.int64, types.Tuple(task_types[1:]))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            threads, num_tasks, args = values
            context.add_linking_libs([compiled.library])
            # A job is the next task to claim, the number of tasks, and their arguments.
            state = cgutils.make_anonymous_struct(builder, [_I64(0), num_tasks, args])
            job = builder.bitcast(cgutils.alloca_once_value(builder, state), _OPAQUE)
            worker = _define_worker(context, builder.module, compiled, state.type)
            alone = builder.or_(
                builder.icmp_signed("<=", threads, _I64(1)),
                builder.icmp_signed("<=", num_tasks, _I64(1)),
            )
            with builder.if_else(alone) as (here, together):
                with here:
                    builder.call(worker, [job])
                with together:
                    fork_type = ir.FunctionType(ir.VoidType(), [worker.type, _OPAQUE, _I32, _I32])
                    fork = cgutils.get_or_insert_function(
                        builder.module, fork_type, "GOMP_parallel"
                    )
                    builder.call(fork, [worker, job, builder.trunc(threads, _I32), _I32(0)])

        return signature, generate

    return launch


def _define_worker(context: Any, module: Any, compiled: Any, job_type: Any) -> Any:
    worker = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [_OPAQUE]), module.get_unique_name("worker")
    )
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    counter, num_tasks, args = (cgutils.gep_inbounds(builder, job, 0, i) for i in range(3))
    num_tasks, args = builder.load(num_tasks), cgutils.unpack_tuple(builder, builder.load(args))
    claim, run, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(claim)
    builder.position_at_end(claim)
    index = builder.atomic_rmw("add", counter, _I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", index, num_tasks), run, done)
    builder.position_at_end(run)
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, [index, *args])
    builder.branch(claim)
    builder.position_at_end(done)
    builder.ret_void()
    return worker
