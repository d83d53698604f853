"""Finds a real `tritonserver`, and the environment that lets its Python backend find Loraplex."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from loraplex.cache import cache_root
from loraplex.errors import LoraplexError


class TritonCommand(NamedTuple):
    argv: list[str]
    env: dict[str, str]


def triton_command(arguments: list[str]) -> TritonCommand:
    """A `tritonserver` on PATH if there is one, else the one in NVIDIA's nvidia-pytriton wheel."""
    env = dict(os.environ)
    # The backend's stub ignores PYTHONPATH, and takes its packages from the first python3 on PATH.
    _prepend(env, "PATH", Path(sys.executable).parent)
    if (folder := _libpython_folder()) is not None:
        _prepend(env, "LD_LIBRARY_PATH", folder)
    if binary := shutil.which("tritonserver"):
        return TritonCommand([binary, *arguments], env)

    _check_embedded_can_run(folder)
    home = embedded_home()
    if not any(argument.startswith("--backend-directory") for argument in arguments):
        arguments = [f"--backend-directory={_backend_directory(home)}", *arguments]
    return TritonCommand([str(home / "bin" / "tritonserver"), *arguments], env)


def embedded_home() -> Path:
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise LoraplexError(
            "there is no tritonserver on PATH, and nvidia-pytriton is not installed"
        )
    return Path(spec.origin).parent / "tritonserver"


def _libpython_name() -> str:
    return f"libpython{sysconfig.get_python_version()}.so.1.0"


def _libpython_folder() -> Path | None:
    # A relocated Python's sysconfig may still name the place where it was built.
    folders = (Path(sysconfig.get_config_var("LIBDIR") or "/"), Path(sys.base_prefix, "lib"))
    return next((folder for folder in folders if (folder / _libpython_name()).exists()), None)


def _check_embedded_can_run(libpython_folder: Path | None) -> None:
    if not version("numpy").startswith("1."):
        raise LoraplexError(
            f"the embedded Triton reads garbage under NumPy {version('numpy')}: "
            "run `pip install 'numpy<2'`, or put a newer tritonserver on PATH"
        )
    if libpython_folder is None:
        try:
            ctypes.CDLL(_libpython_name())
        except OSError:
            raise LoraplexError(
                f"Triton needs {_libpython_name()}, which this Python lacks: install your system's "
                "libpython package, or use a Python built with --enable-shared"
            ) from None


def _backend_directory(home: Path) -> Path:
    """The backend and this Python's stub, side by side. Links keep their library paths working."""
    stub = home / "python_backend_stubs" / sysconfig.get_python_version()
    directory = cache_root() / f"backends-{hashlib.sha256(bytes(stub)).hexdigest()[:16]}"
    (directory / "python").mkdir(parents=True, exist_ok=True)
    for source in (
        home / "backends" / "python" / "libtriton_python.so",
        home / "backends" / "python" / "triton_python_backend_utils.py",
        stub / "triton_python_backend_stub",
    ):
        try:
            (directory / "python" / source.name).symlink_to(source)
        except FileExistsError:
            continue
    return directory


def _prepend(env: dict[str, str], name: str, folder: Path) -> None:
    env[name] = os.pathsep.join(filter(None, [str(folder), env.get(name)]))
