"""Chooses the device, the kernels, and how much of the machine an instance takes."""

import ctypes
import logging
import os
import re

import psutil
import torch

from loraplex.kernels.interface import Kernels
from loraplex.kernels.layout import FP8
from loraplex.runtime.cgroups import read_cgroup
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.gpus import present_gpu
from loraplex.runtime.settings import Settings

log = logging.getLogger(__name__)

_GIB = 2**30


def choose_devices(name: str, count: int) -> tuple[torch.device, ...]:
    """One for each rank. Unless they are listed, as in cuda:2,3, the GPUs are the first ones."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        # Also when the CPU is asked for, which is how Triton passes on that it found no GPU.
        if (gpu := present_gpu()) and not torch.cuda.is_available():
            log.warning("this machine has a GPU (%s) that cannot be used: %s", gpu, _why_no_gpu())
        return (torch.device("cpu"),) * count
    if not re.fullmatch(r"cuda(:\d+(,\d+)*)?", name, re.ASCII):
        raise InvalidArgumentError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    numbers = [int(number) for number in re.findall(r"\d+", name)] or range(count)
    if len(numbers) != count:
        raise InvalidArgumentError(f"tensor_parallel is {count}, but the device is {name}")
    if not torch.cuda.is_available():
        raise InvalidArgumentError(
            f"{_why_no_gpu()}. Or use the CPU (--device cpu, or KIND_CPU in config.pbtxt)"
        )
    if max(numbers) >= (seen := torch.cuda.device_count()):
        raise InvalidArgumentError(
            f"the instance needs cuda:{max(numbers)}, and the last GPU is cuda:{seen - 1}. "
            "Change --device, or lower --tensor-parallel"
        )
    return tuple(torch.device("cuda", number) for number in numbers)


def _why_no_gpu() -> str:
    fault = f"torch {torch.__version__} sees no GPU"
    if not torch.backends.cuda.is_built():
        return f"{fault}, since it was built without CUDA. Install a CUDA build of torch"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        fault += f" ({' '.join(str(error).split())[:300]})"
    return f"{fault}. Check the driver with nvidia-smi, and LD_LIBRARY_PATH"


def choose_kernels(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    # Imported here, so that each machine needs only its own compiler.
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
            raise InvalidArgumentError("the triton kernels need a GPU, or TRITON_INTERPRET=1")
        from loraplex.kernels.triton.backend import TritonKernels

        return TritonKernels(device, dtype)
    if device.type != "cpu":
        raise InvalidArgumentError(f"the {name} kernels run on the CPU only")
    if name == "reference":
        from loraplex.kernels.reference import ReferenceKernels

        return ReferenceKernels()
    from loraplex.kernels.cpu.backend import CpuKernels

    return CpuKernels(threads)


def choose_kv_dtype(name: str, kernels: Kernels) -> torch.dtype:
    if name == "bfloat16" and kernels.dtype == torch.float16:
        raise InvalidArgumentError(
            "kv_cache_dtype is bfloat16, which would save nothing beside a dtype of float16. "
            "Leave it out, or choose fp8"
        )
    return {"auto": kernels.dtype, "bfloat16": torch.bfloat16, "fp8": FP8}[name]


def pool_bytes(settings: Settings, device: torch.device, sharers: int) -> int:
    """One rank's pool. Call it once the weights are on the device."""
    if settings.memory is not None:
        return settings.memory // sharers
    if device.type == "cpu":
        return max(_GIB, min(4 * _GIB, int(_host_memory() * settings.share) // 4) // sharers)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Instances load at the same time, so what is free now may be another's share.
    room = min(free, int(total * settings.share) // sharers - torch.cuda.memory_reserved(device))
    if room <= 0:
        raise InvalidArgumentError(
            f"the weights take more than this instance's share of {device}, which leaves no pool. "
            "Set --memory or --share for each model on it, or lower --instances"
        )
    # The rest is for activations and logits.
    return max(room // 4, int(room * 0.9) - 2 * _GIB)


def host_cache_bytes(settings: Settings, device: torch.device) -> int:
    """A running request's adapter stays in the host cache, so a GPU's large batches need more."""
    roomy = 0 if device.type == "cpu" else int(_host_memory() * settings.share) // 8
    return settings.host_cache or max(_GIB, roomy)


def image_cache_bytes(settings: Settings, device: torch.device) -> int:
    return settings.image_cache or (_GIB // 4 if device.type == "cpu" else 2 * _GIB)


def return_freed_memory() -> None:
    """Loading and compiling leave holes in the heap, which glibc would keep."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def _host_memory() -> int:
    return min([psutil.virtual_memory().total, *read_cgroup("memory.max")])
