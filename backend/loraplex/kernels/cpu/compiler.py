"""How the CPU kernels are compiled and cached."""

import contextlib
import fcntl
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching

from loraplex.runtime.cache_folder import cache_root, start_compiling

# Without reference counts threads share arrays for free, but no kernel can allocate one.
# NaN and infinity keep their meaning, so that a broken adapter shows in its logits.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "fastmath": {"contract"}}
ROUTINE_OPTIONS: dict[str, Any] = {}  # see linking.py


def cache_key(kernels: Path) -> str:
    """Changes with all that is compiled in, because Numba checks only a function's own file.

    `kernels` is the package's folder. Compiled code takes nothing from outside it.
    """
    compiler = f"{numba.__version__} {llvmlite.__version__} {numba.config.OPT}"
    digest = hashlib.sha256(compiler.encode())
    for path in sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")]):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


_CACHE_FOLDER = str(cache_root() / f"kernels-{cache_key(Path(__file__).parents[1])}")


class CacheLocator(caching.UserProvidedCacheLocator):
    """Numba's own goes by the source's path and date. With this one, all installs share a cache."""

    def get_cache_path(self) -> str:
        return _CACHE_FOLDER

    def get_source_stamp(self) -> int:
        return 0

    @classmethod
    def from_function(cls, function: Any, file: str) -> "CacheLocator":
        return cls(function, file)


def compile_apart() -> None:
    """On a first start, has another process fill the cache, or waits for one that is at it.

    LLVM would leave 200 MB in this one for good. If it fails, the kernels compile here after all.
    """
    with contextlib.suppress(OSError):
        with cache_lock():
            if any(Path(_CACHE_FOLDER).glob("program.run-*.nbc")):
                return
        start_compiling().wait()


@contextlib.contextmanager
def cache_lock() -> Iterator[None]:
    with open(f"{_CACHE_FOLDER}.lock", "w") as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_EX)  # instances start together
        yield


def kernel(function: Callable[..., Any]) -> Any:
    """A function that Python calls. It releases the GIL, and is cached outside the package."""
    # Numba reads this global as it wraps a function. Other users of Numba get it back.
    previous = numba.config.CACHE_LOCATOR_CLASSES
    numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.{CacheLocator.__name__}"
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    finally:
        numba.config.CACHE_LOCATOR_CLASSES = previous


def routine(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, **_OPTIONS, **ROUTINE_OPTIONS}
    return numba.njit(function, **options)


def inlined(function: Callable[..., Any]) -> Any:
    """A short routine. Numba optimises all that a routine calls again, which this one spares it."""
    return numba.njit(function, inline="always", **_OPTIONS)
