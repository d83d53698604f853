"""Vectors of fp32 and raw pointers, for Numba. LLVM lowers them to whatever the CPU has."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

FEATURES = set((numba.config.CPU_FEATURES or codegen.get_host_cpu_features()).split(","))
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)
_INTS = ir.VectorType(I32, LANES)

Array = Any  # a NumPy array, in compiled code
Pointer = Any  # Adding n moves it n elements


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR)


_vector = _VectorType()
_pointer = types.CPointer(types.float32)


def emit_call(builder: Any, name: str, returns: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def emit_splat(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, _INTS(0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def emit_sum(builder: Any, vector: Any) -> Any:
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return emit_call(builder, name, F32, F32(-0.0), vector, fastmath=("reassoc",))


def emit_fp8(builder: Any, words: Any) -> Any:
    """The e4m3 number in the low byte of each lane."""
    size = builder.and_(words, _INTS(0x7F))
    normal = builder.bitcast(builder.add(builder.shl(size, _INTS(20)), _INTS(120 << 23)), VECTOR)
    # Not by way of fp32's own subnormals, on which a multiplication takes a hundred cycles.
    tiny = builder.fmul(builder.sitofp(size, VECTOR), VECTOR(2.0**-9))
    value = builder.select(builder.icmp_signed("<", size, _INTS(8)), tiny, normal)
    value = builder.select(builder.icmp_signed("==", size, _INTS(0x7F)), VECTOR(math.nan), value)
    sign = builder.and_(builder.shl(words, _INTS(24)), _INTS(-(2**31)))
    return builder.bitcast(builder.or_(builder.bitcast(value, _INTS), sign), VECTOR)


def _emit_first_lanes(builder: Any, count: Any) -> Any:
    count = emit_splat(builder, builder.trunc(count, I32))
    return builder.icmp_signed("<", _INTS(list(range(LANES))), count)


def emit_load(builder: Any, pointer: Any, count: Any) -> Any:
    """The first `count` lanes, and zero in the others, whose memory is not touched."""
    pointer = builder.bitcast(pointer, VECTOR.as_pointer())
    result = cgutils.alloca_once(builder, VECTOR)
    # Masked moves are slow before AVX-512, so whole vectors go round them.
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with part:
            mask = _emit_first_lanes(builder, count)
            name = f"llvm.masked.load.v{LANES}f32.p0"
            builder.store(
                emit_call(builder, name, VECTOR, pointer, I32(4), mask, VECTOR(0)), result
            )
    return builder.load(result)


def emit_store(builder: Any, pointer: Any, vector: Any, count: Any) -> None:
    pointer = builder.bitcast(pointer, VECTOR.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), True) as (whole, part):
        with whole:
            builder.store(vector, pointer, align=4)
        with part:
            mask = _emit_first_lanes(builder, count)
            name = f"llvm.masked.store.v{LANES}f32.p0"
            emit_call(builder, name, ir.VoidType(), vector, pointer, I32(4), mask)


def _operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from kernels, with those argument types."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return emit(builder, *values)

        # Numba counts an intrinsic's parameters.
        typers = (
            lambda typing, a: (signature, generate),
            lambda typing, a, b: (signature, generate),
            lambda typing, a, b, c: (signature, generate),
        )
        return intrinsic(typers[len(signature.args) - 1])

    return define


load = _operation(_vector(_pointer, types.int64))(emit_load)
store = _operation(types.void(_pointer, _vector, types.int64))(emit_store)
splat = _operation(_vector(types.float32))(emit_splat)
lane_sum = _operation(types.float32(_vector))(emit_sum)


def _emit_narrow(builder: Any, address: Any, bits: int) -> Any:
    kind = ir.VectorType(ir.IntType(bits), LANES)
    return builder.zext(builder.load(builder.inttoptr(address, kind.as_pointer()), align=1), _INTS)


@_operation(_vector(types.int64))
def load_bf16(builder: Any, address: Any) -> Any:
    return builder.bitcast(builder.shl(_emit_narrow(builder, address, 16), _INTS(16)), VECTOR)


@_operation(_vector(types.int64))
def load_fp8(builder: Any, address: Any) -> Any:
    return emit_fp8(builder, _emit_narrow(builder, address, 8))


@_operation(types.float32(_vector))
def lane_max(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, vector)


@_operation(_vector(_vector, _vector))
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_operation(_vector(_vector, _vector))
def at_least(builder: Any, values: Any, floors: Any) -> Any:
    """Zero in the lanes that are below their floor."""
    return builder.select(builder.fcmp_ordered("<", values, floors), VECTOR(0), values)


@_operation(_vector(_vector))
def exp(builder: Any, x: Any) -> Any:
    """Within about one unit in the last place. Exactly 0 below -87, and capped above 88."""
    tiny = builder.fcmp_ordered("<", x, VECTOR(-87.0))
    x = builder.select(tiny, VECTOR(-87.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, VECTOR(88.0)), VECTOR(88.0), x)
    # x = n ln 2 + r. Adding 1.5 * 2^23 rounds n to an integer and leaves it in the low bits.
    shifted = emit_fma(builder, x, VECTOR(1.4426950408889634), VECTOR(12582912.0))
    n = builder.fsub(shifted, VECTOR(12582912.0))
    r = emit_fma(builder, n, VECTOR(-0.693359375), x)
    r = emit_fma(builder, n, VECTOR(2.1219444005469057e-4), r)
    series = VECTOR(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, r, VECTOR(1 / factorial))
    exponent = builder.shl(builder.add(builder.bitcast(shifted, _INTS), _INTS(127)), _INTS(23))
    return builder.select(tiny, VECTOR(0), builder.fmul(series, builder.bitcast(exponent, VECTOR)))


@intrinsic
def address(typing: Any, pointer: Any) -> Any:
    """0 for an operand that was None."""
    return types.int64(pointer), lambda _, builder, __, values: builder.ptrtoint(values[0], I64)


def pointer_to(element: Any) -> Any:
    """The operation that turns an address into a pointer to that Numba type."""
    target = F32 if element == types.float32 else ir.IntType(element.bitwidth)
    define = _operation(types.CPointer(element)(types.int64))
    return define(lambda builder, address: builder.inttoptr(address, target.as_pointer()))


table_at, floats_at = pointer_to(types.int64), pointer_to(types.float32)


@_operation(types.float32(types.int64))
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@_operation(types.int64(types.float32))
def bits_of(builder: Any, value: Any) -> Any:
    return builder.zext(builder.bitcast(value, I32), I64)


@_operation(types.int64(types.CPointer(types.int64)))
def claim(builder: Any, counter: Any) -> Any:
    """Adds one to a counter that threads share, and returns what it was."""
    return builder.atomic_rmw("add", counter, I64(1), "monotonic")


@intrinsic
def start(typing: Any, array: Any) -> Any:
    """A pointer to an array's first element."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic(prefer_literal=True)
def scratch(typing: Any, size: Any) -> Any:
    """A constant number of floats on the calling thread's stack."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, F32, size=size.literal_value)
        memory.align = 64
        return memory

    return (_pointer(size), generate) if isinstance(size, types.IntegerLiteral) else None


@intrinsic
def _advance(typing: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, v: builder.gep(v[0], [v[1]])


@overload(operator.add, strict=False)
def _add_to_pointer(a: Any, b: Any) -> Any:
    if isinstance(a, types.CPointer) and isinstance(b, types.Integer):
        return lambda a, b: _advance(a, b)
    return None


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    apply = _operation(_vector(_vector, _vector))(lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(symbol, strict=False)
    def choose(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if a == b == _vector else None


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
