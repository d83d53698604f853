"""What is assumed of the machine: its libraries, its GPU, its Triton and its packages."""

import importlib.util
import os
import platform
import sysconfig
import tomllib
from pathlib import Path

import pytest
import torch

from loraplex import InvalidArgumentError, Settings
from loraplex.launch import ready, triton_binary
from loraplex.launch.cli import main
from loraplex.launch.repository import TritonModel
from loraplex.launch.server_options import ServerOptions
from loraplex.runner.resources import choose_devices
from loraplex.runtime import gpus

COMPAT = "/usr/local/cuda/compat/lib:/usr/local/nvidia/lib"
SYSTEM = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))


@pytest.mark.parametrize(
    ("before", "folder", "after"),
    [
        (COMPAT, Path("/opt/python/lib"), f"{COMPAT}:/opt/python/lib"),
        (COMPAT, SYSTEM, COMPAT),
        ("", SYSTEM, ""),  # it would still come before the loader's own list
        ("", Path("/opt/python/lib"), "/opt/python/lib"),
    ],
)
def test_pythons_library_folder_hides_no_other(monkeypatch, before, folder, after):
    monkeypatch.setenv("LD_LIBRARY_PATH", before)
    monkeypatch.setattr(triton_binary, "_libpython_folder", lambda: folder)
    assert triton_binary.triton_command([]).env["LD_LIBRARY_PATH"] == after


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    (tmp_path / "nvidiactl").touch()
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(gpus, "DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return tmp_path / "nvidia3"


@pytest.mark.parametrize(
    ("is_built", "cause"), [(False, "built without CUDA"), (True, "the driver is too old")]
)
def test_an_unusable_gpu_is_named_with_the_cause(idle_gpu, monkeypatch, caplog, is_built, cause):
    def fail():
        raise RuntimeError("the driver\nis too old")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(torch.cuda, "init", fail)
    assert choose_devices("auto", 1) == (torch.device("cpu"),)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert str(idle_gpu) in record.message
    assert cause in record.message
    with pytest.raises(InvalidArgumentError, match=cause):
        choose_devices("cuda", 1)


def test_a_gpu_that_is_hidden_or_absent_is_no_warning(idle_gpu, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        choose_devices("auto", 1)
    idle_gpu.unlink()
    choose_devices("auto", 1)
    assert not caplog.records


def running(name="loraplex", device="auto", ranks=("cpu",), listed=(), **info):
    info = {
        "device": ranks[0],
        "dtype": "float32",
        "quantize": None,
        "model_impl": "native",
        "tasks": ["generate"],
    } | info
    info["ranks"] = [{"device": rank} for rank in ranks]
    config = {"instance_group": [{"gpus": listed}]}
    return ready.Running.of(TritonModel(Settings("m"), name, device), info, config)


def test_serve_warns_when_auto_passes_over_a_gpu(idle_gpu):
    models = [running("a"), running("b", "cpu"), running("c", ranks=["cuda:0"])]
    (warning,) = ready.warnings("2.71.0", models, ServerOptions())
    assert warning.startswith("model a runs on the CPU, although this machine has a GPU")


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ([running(), running("b")], "Running on cpu in float32 (native)"),
        (
            [running(ranks=["cuda:1"], listed=[0, 1], dtype="float16")],
            "on cuda:0,1 in float16 (native)",
        ),
        ([running(ranks=["cuda:2", "cuda:3"])], "on cuda:2,3 in float32 (native)"),
        (
            [running(), running("b", quantize="int8")],
            ", b runs on cpu in float32 with int8 weights (native)",
        ),
        ([], "No model is loaded"),
    ],
)
def test_the_ready_line_names_each_device_and_precision(models, words):
    assert f"{words}. Try: loraplex " in ready.ready_line(models, ServerOptions())


@pytest.mark.parametrize(
    ("version", "options", "count"),
    [
        ("2.51.0", {"host": "0.0.0.0"}, 1),
        ("2.66.0", {"triton_host": "::"}, 1),
        ("2.51.0", {"host": "0.0.0.0", "api_key": "k"}, 0),
        ("2.51.0", {"host": "::1"}, 0),
        ("2.71.0dev", {"host": "0.0.0.0"}, 0),
        ("2.100.0", {"host": "0.0.0.0"}, 0),
    ],
)
def test_an_old_triton_off_loopback_is_a_warning(version, options, count):
    found = ready.warnings(version, [], ServerOptions(**options))
    assert ["remote code execution" in warning for warning in found] == [True] * count


@pytest.mark.parametrize("grpc", [[], ["--grpc-address", "[::1]"]])
def test_so_is_the_embedded_one_on_its_default_addresses(monkeypatch, capsys, grpc):
    class Executed(BaseException):
        pass

    def execve(*_):
        raise Executed

    monkeypatch.setattr(os, "execve", execve)
    monkeypatch.setattr(triton_binary.shutil, "which", lambda name: None)
    with pytest.raises(Executed):
        main(["tritonserver", "--model-repository=r", "--http-address=127.0.0.1", *grpc])
    assert ("remote code execution" in capsys.readouterr().err) == (not grpc)


@pytest.mark.parametrize(
    ("usage", "added"),
    [("--http-max-input-size", [f"--http-max-input-size={256 * 2**20}"]), ("--http-port", [])],
)
def test_the_cap_on_bodies_is_raised_where_there_is_one(tmp_path, monkeypatch, usage, added):
    (tmp_path / "tritonserver").write_text(f"#!/bin/sh\necho '  {usage} <integer>' >&2; exit 1")
    (tmp_path / "tritonserver").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert triton_binary.triton_command(["--id=a"]).argv[1:] == [*added, "--id=a"]


@pytest.mark.parametrize(("glibc", "advice"), [("2.36", "'.[server]'"), ("2.31", "has glibc 2.31")])
def test_with_no_triton_serve_says_how_to_get_one_first(monkeypatch, capsys, glibc, advice):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
    assert main(["serve", "./no-such-model"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line
    assert "tritonserver on PATH" in line


def test_only_an_extra_brings_the_embedded_triton():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    assert "<" not in project["requires-python"]
    assert not [x for x in project["dependencies"] if "pytriton" in x or "numpy<" in x]
    assert "loraplex[server,storage]" in project["optional-dependencies"]["dev"]
