"""The kernels on hardware that this machine may not have.

`make test` takes one case of each test, and `make test-sweep` the others.
"""

import functools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import codegen

# In KiB. For sm_80 it is an A10's, the least among the GPUs that run that code.
SHARED_MEMORY = {"80": 99, "90": 227, "100": 227, "gfx942": 64}
CPU_FEATURES = {
    "x86-64": "+sse2",
    "haswell": "+avx,+avx2,+fma,+f16c",
    "alderlake": "+avx,+avx2,+fma,+f16c,+avxvnni",
}
PRODUCTS = ("_shrink", "_expand", "_attend", "_multiply")

pytestmark = pytest.mark.slow
sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [
        ("80", "bfloat16"),  # which has limits on both shared memory and spills
        sweep("80", "float16"),
        *(sweep(arch, "bfloat16") for arch in ("90", "100", "gfx942")),
    ],
)
def test_every_gpu_kernel_compiles(arch, dtype):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", arch, dtype]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    variants = [json.loads(line) for line in done.stdout.splitlines()]

    sources = "".join(p.read_text() for p in Path("backend/loraplex/kernels/triton").glob("*.py"))
    assert {variant["name"] for variant in variants} == set(re.findall(r"(?m)^ +(_\w+)\[", sources))
    for variant in variants:
        assert variant["bytes"] > 0
        assert variant["shared"] <= SHARED_MEMORY[arch] * 1024, variant
        assert variant["mma"] == (variant["name"] in PRODUCTS), variant
        assert arch not in ("80", "90") or variant["spilt"] == 0, variant


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("cpu", "optimised"), [("haswell", False), *(sweep(cpu, True) for cpu in CPU_FEATURES)]
)
def test_cpu_kernels_on_narrower_vectors(cpu, optimised, tmp_path):
    features = CPU_FEATURES[cpu]
    if missing := set(features.split(",")) - set(codegen.get_host_cpu_features().split(",")):
        pytest.skip(f"this CPU lacks {sorted(missing)}")
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    if not optimised:
        # It compiles in a fifth of the time. Numba's cache ignores the level, so it gets its own.
        env |= {"NUMBA_OPT": "0", "XDG_CACHE_HOME": str(tmp_path)}
    files = [
        f"tests/kernels/test_{name}.py" for name in ("lora", "attention", "dense", "fused", "coded")
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cpu", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize(
    ("cpu", "features"),
    [("icelake-server", "+avx512f,+avx512bw,+avx512vnni"), ("alderlake", "+avx,+avx2,+avxvnni")],
)
def test_a_product_of_integers_is_one_instruction_with_vnni(cpu, features):
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "tests.support.assemble_products", "8"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.findall(r"vpdpwssd|vpmaddwd", done.stdout) == ["vpdpwssd"] * 8
