"""How a program's tasks are shared among threads.

The calling thread leads: it posts each stage's tasks, and goes on as soon as they are done,
whichever threads did them. A barrier after each stage would also wait for a thread that has lost
its core to another process, a few hundred times in every step.

The helpers are torch's OpenMP threads, because a second pool would spin against that one.
"""

import ctypes
import platform
import time
from collections.abc import Callable
from typing import Any

import torch  # noqa: F401  (loads the OpenMP runtime)
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

from loraplex.kernels.cpu.compiler import inlined, routine
from loraplex.kernels.cpu.simd import I32, I64, Pointer, emit_call
from loraplex.runtime.errors import LoraplexError

# A team is int64. The first cache line is what helpers poll: the number of threads, whether the
# program is over, and the stage's function, arguments, tasks, and tasks that nobody has claimed.
SIZE, _OVER, _FUNCTION, _ARGUMENTS, _NUM_TASKS, _UNCLAIMED = range(6)
# The leader polls the tasks done. Each thread adds the CPU time that it got, as it leaves.
_DONE, _CPU_NANOSECONDS, _BEGAN, WORDS = 16, 17, 18, 32

_WALL_CLOCK, _THREAD_CLOCK = time.CLOCK_MONOTONIC, time.CLOCK_THREAD_CPUTIME_ID
# A waiting thread spins for some tens of microseconds, and then offers its core at every turn.
_SPINS = 1000

_VOID = ir.VoidType()
_OPAQUE = ir.IntType(8).as_pointer()
_TASK = ir.FunctionType(_VOID, [_OPAQUE, I64])
_words = types.CPointer(types.int64)


def _link_openmp() -> None:
    for name in ("GOMP_parallel_start", "GOMP_parallel_end"):
        try:
            function = getattr(ctypes.CDLL(None), name)
        except AttributeError:
            raise LoraplexError("the CPU kernels need a build of torch that uses OpenMP") from None
        binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


_link_openmp()


@intrinsic
def _read(typing: Any, word: Any) -> Any:
    """Also sees all that the word's writer wrote before it."""
    return types.int64(_words), lambda _, builder, __, v: builder.load_atomic(v[0], "acquire", 8)


@intrinsic
def _publish(typing: Any, word: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(_words, types.int64), generate


@intrinsic
def _add(typing: Any, word: Any, change: Any) -> Any:
    """Returns the word's old value. It orders memory as both `_read` and `_publish` do."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", *values, "acq_rel")

    return types.int64(_words, types.int64), generate


@intrinsic
def _wait(typing: Any, turns_waited: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        with builder.if_else(builder.icmp_signed("<", values[0], I64(_SPINS))) as (soon, late):
            with soon:
                if platform.machine() == "x86_64":
                    emit_call(builder, "llvm.x86.sse2.pause", _VOID)
            with late:
                emit_call(builder, "sched_yield", I32)

    return types.void(types.int64), generate


@intrinsic
def _nanoseconds(typing: Any, clock: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.LiteralStructType([I64, I64]))
        emit_call(builder, "clock_gettime", I32, builder.trunc(values[0], I32), timespec)
        seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(timespec))
        return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)

    return types.int64(types.int64), generate


@intrinsic
def _call_task(typing: Any, function: Any, arguments: Any, task: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], _TASK.as_pointer())
        builder.call(function, [builder.inttoptr(values[1], _OPAQUE), values[2]])

    return types.void(types.int64, types.int64, types.int64), generate


@routine
def _take_tasks(team: Pointer) -> None:
    # The stage is read only after a claim: it cannot end while a claimed task is not done.
    while True:
        left = _add(team + _UNCLAIMED, -1)
        if left <= 0:
            break
        _call_task(team[_FUNCTION], team[_ARGUMENTS], team[_NUM_TASKS] - left)
        _add(team + _DONE, 1)


@routine
def _lead_stage(team: Pointer, function: int, arguments: int, num_tasks: int) -> None:
    if team[SIZE] == 1 or num_tasks <= 1:
        for task in range(num_tasks):
            _call_task(function, arguments, task)
        return
    team[_FUNCTION], team[_ARGUMENTS], team[_NUM_TASKS] = function, arguments, num_tasks
    team[_DONE] = 0
    _publish(team + _UNCLAIMED, num_tasks)
    _take_tasks(team)
    turns = 0
    while _read(team + _DONE) < num_tasks:
        _wait(turns)
        turns += 1


@routine
def _help(team: Pointer) -> None:
    began, turns = _nanoseconds(_THREAD_CLOCK), 0
    while not _read(team + _OVER):
        if _read(team + _UNCLAIMED) > 0:
            _take_tasks(team)
            turns = 0
        else:
            _wait(turns)
            turns += 1
    _add(team + _CPU_NANOSECONDS, _nanoseconds(_THREAD_CLOCK) - began)


def _emit_routine(context: Any, builder: Any, function: Any, kinds: Any, values: Any) -> None:
    function.compile(kinds)
    compiled = function.overloads[kinds]
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)


def _define_entry(module: Any, kind: Any) -> tuple[Any, Any]:
    """A C function, for other threads to call through a pointer, and a builder inside it."""
    entry = ir.Function(module, kind, module.get_unique_name("entry"))
    entry.linkage = "internal"
    return entry, ir.IRBuilder(entry.append_basic_block())


@intrinsic
def _start_helpers(typing: Any, team: Any, threads: Any) -> Any:
    _help.compile((_words,))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        team, threads = values
        entry, inside = _define_entry(builder.module, ir.FunctionType(_VOID, [team.type]))
        _emit_routine(context, inside, _help, (_words,), entry.args)
        inside.ret_void()
        emit_call(builder, "GOMP_parallel_start", _VOID, entry, team, builder.trunc(threads, I32))

    return types.void(_words, types.int64), generate


@intrinsic
def _join_helpers(typing: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        emit_call(builder, "GOMP_parallel_end", _VOID)

    return types.void(), generate


@inlined
def assemble(team: Pointer, threads: int) -> None:
    """Starts a team in that memory. The calling thread must `dismiss` it."""
    team[SIZE], team[_OVER], team[_UNCLAIMED] = threads, 0, 0
    team[_BEGAN] = _nanoseconds(_WALL_CLOCK)
    team[_CPU_NANOSECONDS] = -_nanoseconds(_THREAD_CLOCK)
    if threads > 1:
        _start_helpers(team, threads)


@inlined
def dismiss(team: Pointer) -> tuple[float, float]:
    """Waits for the helpers. Returns the seconds that the team lasted, and its CPU seconds."""
    ended = _nanoseconds(_THREAD_CLOCK)
    _publish(team + _OVER, 1)
    if team[SIZE] > 1:
        _join_helpers()
    lasted = _nanoseconds(_WALL_CLOCK) - team[_BEGAN]
    return lasted / 1e9, (team[_CPU_NANOSECONDS] + ended) / 1e9


def parallel(function: Callable[..., None]) -> Any:
    """Turns `f(task, *args)` into `f(team, num_tasks, args)`, which runs every task.

    Only the team's leader calls it. Threads take the next task as they come free.
    """
    task: Any = function if is_jitted(function) else routine(function)
    stage_types = (_words, types.int64, types.int64, types.int64)

    @intrinsic
    def launch(typing: Any, team: Any, num_tasks: Any, args: Any) -> Any:
        task_types = (types.int64, *(types.unliteral(arg) for arg in args))
        task.compile(task_types)
        _lead_stage.compile(stage_types)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            team, num_tasks, args = values
            entry, inside = _define_entry(builder.module, _TASK)
            stored = inside.load(inside.bitcast(entry.args[0], args.type.as_pointer()))
            arguments = [entry.args[1], *cgutils.unpack_tuple(inside, stored)]
            _emit_routine(context, inside, task, task_types, arguments)
            inside.ret_void()
            pointers = entry, cgutils.alloca_once_value(builder, args)
            stage = [team, *(builder.ptrtoint(pointer, I64) for pointer in pointers), num_tasks]
            _emit_routine(context, builder, _lead_stage, stage_types, stage)

        return types.void(_words, types.int64, types.Tuple(task_types[1:])), generate

    return launch
