"""Finds a real `tritonserver`, and the environment that lets its Python backend find Loraplex."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from loraplex.runtime.cache_folder import cache_root
from loraplex.runtime.errors import LoraplexError

# Of the Triton in nvidia-pytriton, at the version that pyproject.toml pins.
EMBEDDED_VERSION = "2.51.0"
_EMBEDDED_GLIBC = (2, 35)
_BODY_FLAG = "--http-max-input-size"
# Twice the largest input, which leaves room for the others, for base64 and for JSON's escapes.
_MAX_BODY_BYTES = 256 * 2**20
_OTHER_TRITON = "put a tritonserver on PATH, as in the image that Loraplex's Dockerfile builds"


class TritonCommand(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    is_embedded: bool


def triton_command(arguments: list[str]) -> TritonCommand:
    """A `tritonserver` on PATH if there is one, else the one in NVIDIA's nvidia-pytriton wheel."""
    env = dict(os.environ)
    # The backend's stub ignores PYTHONPATH, and takes its packages from the first python3 on PATH.
    env["PATH"] = _joined(Path(sys.executable).parent, env.get("PATH"))
    # Python's folder may also hold the driver's libcuda, which must not hide the compatibility
    # library of NVIDIA's image. So it goes last, and not at all if the loader searches it anyway.
    if (folder := _libpython_folder()) is not None and not _is_system_folder(folder):
        env["LD_LIBRARY_PATH"] = _joined(env.get("LD_LIBRARY_PATH"), folder)
    if binary := shutil.which("tritonserver"):
        return TritonCommand([binary, *_body_limit(binary, env), *arguments], env, False)

    home = embedded_home()
    _check_embedded_can_run(folder)
    if not any(argument.startswith("--backend-directory") for argument in arguments):
        arguments = [f"--backend-directory={_backend_directory(home)}", *arguments]
    return TritonCommand([str(home / "bin" / "tritonserver"), *arguments], env, True)


def embedded_home() -> Path:
    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise LoraplexError(f"there is no Triton to run. {_how_to_get_triton()}")
    return Path(spec.origin).parent / "tritonserver"


def _how_to_get_triton() -> str:
    library, release = platform.libc_ver()
    if library != "glibc" or tuple(map(int, release.split(".")[:2])) < _EMBEDDED_GLIBC:
        found = f"{library} {release}" if library else "none"
        return f"The one on PyPI needs glibc 2.35, and this system has {found}. So {_OTHER_TRITON}"
    return (
        "In Loraplex's folder, run `uv tool install --force --python 3.12 '.[server]'`, or in an "
        f"environment with Python 3.11 or 3.12, `pip install '.[server]'`. Or {_OTHER_TRITON}"
    )


def _body_limit(binary: str, env: dict[str, str]) -> list[str]:
    """Newer versions cap HTTP bodies at 64 MiB. Older ones have no cap, and refuse the flag."""
    try:
        usage = subprocess.run([binary, "--help"], env=env, capture_output=True)
    except OSError as error:
        raise LoraplexError(f"cannot run {binary}: {error.strerror}") from None
    has_flag = _BODY_FLAG.encode() in usage.stdout + usage.stderr
    return [f"{_BODY_FLAG}={_MAX_BODY_BYTES}"] if has_flag else []


def _libpython_name() -> str:
    return f"libpython{sysconfig.get_python_version()}.so.1.0"


def _libpython_folder() -> Path | None:
    # A relocated Python's sysconfig may still name the place where it was built.
    folders = (Path(sysconfig.get_config_var("LIBDIR") or "/"), Path(sys.base_prefix, "lib"))
    return next((folder for folder in folders if (folder / _libpython_name()).exists()), None)


def _is_system_folder(folder: Path) -> bool:
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    roots = map(Path, ("/lib", "/lib64", "/usr/lib", "/usr/lib64"))
    return any(folder in (root, root / multiarch) for root in roots)


def _check_embedded_can_run(libpython_folder: Path | None) -> None:
    if not version("numpy").startswith("1."):
        raise LoraplexError(
            f"the embedded Triton reads garbage under NumPy {version('numpy')}: "
            "run `pip install 'numpy<2'`, give Loraplex an environment of its own with `uv tool` "
            "or `pipx`, or put a newer tritonserver on PATH"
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


def _joined(*paths: Path | str | None) -> str:
    return os.pathsep.join(str(path) for path in paths if path)
