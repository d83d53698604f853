"""Compiles, with no GPU, every kernel variant that a model the size of Llama 3 8B launches.

Run as a script, because a process that interprets kernels cannot compile them.
Prints one JSON line for each variant.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from loraplex.kernels.batching import Run, build_batch
from loraplex.kernels.layout import (
    FP8,
    GELU,
    Attention,
    Code,
    Coding,
    Linear,
    Norm,
    PageShape,
    Pool,
)
from loraplex.kernels.tiling import tile_adapter
from loraplex.kernels.triton import attention
from loraplex.kernels.triton.backend import TritonKernels


def describe(compiled):
    facts, code = {"shared": compiled.metadata.shared}, compiled.asm
    if "hsaco" in code:
        return facts | {"bytes": len(code["hsaco"]), "mma": "v_mfma" in code["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilt = sum(int(re.search(rf"{kind}:(\d+)", usage)[1]) for kind in ("STACK", "LOCAL"))
    return facts | {"bytes": len(code["cubin"]), "mma": "mma" in code["ptx"], "spilt": spilt}


def compile_instead_of_launching(target):
    seen = set()

    def run(kernel, *args, grid, warmup, **options):
        signature, constants, attributes = {}, {}, {}
        for i, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = mangle_type(value)
                is_round = isinstance(value, int) and value % 16 == 0
                if isinstance(value, torch.Tensor) or (
                    is_round and not parameter.do_not_specialize
                ):
                    attributes[(i,)] = [["tt.divisibility", 16]]
        if (key := repr((kernel.__name__, signature, constants))) not in seen:
            seen.add(key)
            source = ASTSource(kernel, signature, constants, attributes)
            compiled = triton.compile(source, target=target, options=options)
            print(json.dumps({"name": kernel.__name__} | describe(compiled)))

    JITFunction.run = run


def launch_joined(kernels, x, batch, pool):
    def project(*widths):
        linear = Linear(x.new_empty(sum(widths), 1).expand(-1, 4096), None, 4096, widths, 0)
        return kernels.project_for_next(x, linear, batch.lora, pool)

    kernels.joins_lora = True
    kernels.add_norm(x, project(4096), Norm(x[0].float(), None, 1e-5))
    kernels.activate(project(1024, 1024), GELU)
    qkv = project(4096, 1024, 1024)
    kernels.rotate_and_store(qkv, x.float(), None, 0.0, pool.kv[0], batch.attention)


def launch_everything(dtype):
    kernels = TritonKernels(torch.device("cpu"), dtype)
    pool = Pool(PageShape(32, 8, 128, dtype), 1, kernels.device)
    adapter = tile_adapter({}, 3, pool.page).place(pool, [])
    whole = torch.empty(4096, 4096, dtype=torch.int8)
    narrow = Pool(PageShape(32, 8, 128, FP8), 1, kernels.device).kv[0]
    floats, halves, order = (torch.empty(16, dtype=x) for x in (torch.float32, dtype, torch.int32))
    codings = [
        Coding(Code.NIBBLE, 4096, 64, floats, None, False, floats, dtype, None),  # bitsandbytes
        Coding(Code.NIBBLE, 4096, 128, halves, halves, True, None, None, order),  # GPTQ
        Coding(Code.INT8, 4096, 64, floats, floats, False, None, None, None),  # MLX
        Coding(Code.FP8, 4096, 128, floats, None, False, None, None, None),
    ]
    experts = [
        Linear(halves, halves, 4096, (4096,), 0),
        Linear(whole.view(torch.uint8), None, 4096, (4096,), 0, None, codings[0]),
    ]
    for lengths in kernels.warm_up_steps:
        batch = build_batch([Run([0] * n, 0, [0] * n, adapter) for n in lengths], kernels, 4)
        x, qkv = (torch.empty(sum(lengths), width, dtype=dtype) for width in (4096, 6144))
        kernels.add_norm(x, x, Norm(x[0].float(), x[0].float(), 1e-5))
        kernels.rescale(qkv, qkv, (4096, 1024, 1024), 0, batch.lora, pool)
        kernels.add_lora(qkv, x, Linear(x, None, 4096, (4096, 1024, 1024), 0), batch.lora, pool)
        q = kernels.rotate_and_store(qkv, x.float(), x.float(), 1e-5, pool.kv[0], batch.attention)
        for form in (Attention(0.1), Attention(0.1, 4096, 50.0, x.float(), x.float(), True)):
            kernels.attention(q, pool.kv[0], batch.attention, form)
        kernels.rotate_and_store(qkv, x.float(), None, 0.0, narrow, batch.attention)
        kernels.attention(q, narrow, batch.attention, Attention(0.1))
        kernels.activate(qkv, GELU)
        if len(x) == 1:
            launch_joined(kernels, x, batch, pool)
        for coding in codings:
            kernels.matmul(x, Linear(whole.view(torch.uint8), None, 4096, (4096,), 0, None, coding))
        for linear in experts:
            kernels.matmul_experts(x, kernels.stack([linear] * 2), batch.token_ids)
        kernels.matmul(x, Linear(whole, x[0], 4096, (4096,), 0, x[0].float()))


if __name__ == "__main__":
    arch = sys.argv[1]
    attention._is_before_hopper = lambda _: arch == "80"
    is_amd = arch.startswith("gfx")
    compile_instead_of_launching(
        GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", int(arch), 32)
    )
    launch_everything(getattr(torch, sys.argv[2]))
