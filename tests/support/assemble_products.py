"""Prints the assembly of so many integer products onto one sum, for Numba's target CPU."""

import sys

import numba
from llvmlite import binding, ir

from loraplex.kernels.cpu import integers, simd

count, module = int(sys.argv[1]), ir.Module()
signature = ir.FunctionType(ir.VoidType(), [simd.VECTOR.as_pointer(), simd.I64])
function = ir.Function(module, signature, "products")
builder, (vectors, address) = ir.IRBuilder(function.append_basic_block()), function.args
for turn in range(count):
    inputs = builder.load(builder.gep(vectors, [simd.I64(1 + turn)]))
    weights, _ = integers.emit_weight_pairs(builder, address, simd.I64(turn))
    integers.emit_add_pairs(builder, vectors, inputs, weights)
builder.ret_void()

binding.initialize_native_target()
binding.initialize_native_asmprinter()
machine = binding.Target.from_default_triple().create_target_machine(
    cpu=numba.config.CPU_NAME, features=numba.config.CPU_FEATURES
)
print(machine.emit_assembly(binding.parse_assembly(str(module))))
