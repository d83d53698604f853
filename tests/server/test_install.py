"""Loraplex as people install it, run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.engines import GREEDY
from tests.support.server import Server

ROOT = Path(__file__).parents[2]
ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
CONSTRAINTS = ["--constraint", ROOT / "constraints.txt"]
slow = pytest.mark.timeout(1800)


def run(*command, **options):
    done = subprocess.run([*map(str, command)], env=ENV, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def install(folder, *arguments):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *arguments)
    return folder / "venv/bin"


def build_wheel(folder):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def assert_serves(bin_folder, tiny):
    """With relative paths, from the tiny model's own folder."""
    command = [bin_folder / "loraplex", "serve", "model", "--adapters", "adapters", "--device=cpu"]
    with Server(command, cwd=tiny.model.parent, env=ENV) as server, server.client() as client:
        tiny.judge.check("full", [5], client.generate([5], "full", max_tokens=5, **GREEDY))


@pytest.mark.slow
def test_the_wheel_is_complete(tiny, tmp_path):
    bin_folder = install(tmp_path, "--no-deps", build_wheel(tmp_path))
    # Borrows this environment's dependencies. Its link to the checkout is not followed.
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(bin_folder / "python", "-c", "import loraplex; print(loraplex.__file__)", cwd="/")
    assert where.startswith(str(site))
    assert_serves(bin_folder, tiny)


def test_the_client_installs_without_torch(server, tmp_path):
    bin_folder = install(tmp_path, ROOT / "client")
    program = (
        "import importlib.util, loraplex_client as c\n"
        "assert not any(map(importlib.util.find_spec, ['torch', 'loraplex']))\n"
        f"for url in {[server.url('grpc'), server.url('http')]}:\n"
        "    print(c.Client(url).generate('a', max_tokens=2, ignore_eos=True).finish_reason)"
    )
    assert run(bin_folder / "python", "-c", program, cwd="/") == "length\nlength\n"


@slow
@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_serves(tiny, tmp_path, source):
    package = build_wheel(tmp_path).as_uri() if source == "wheel" else f"git+file://{ROOT}"
    assert_serves(install(tmp_path, *CONSTRAINTS, f"loraplex[server] @ {package}"), tiny)


@slow
@pytest.mark.install
def test_the_dockerfiles_commands(tmp_path):
    """All but apt-get, in a scratch folder, with the embedded Triton for the image's."""
    for line in (ROOT / "Dockerfile").read_text().splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY":
            *sources, target = rest.split()
            for source in sources:
                copy = shutil.copytree if (ROOT / source).is_dir() else shutil.copy
                copy(ROOT / source, tmp_path / target)
        elif instruction == "RUN" and "apt-get" not in rest:
            run("sh", "-c", rest, cwd=tmp_path)
        elif instruction == "CMD":
            command = json.loads(rest)
    run(tmp_path / "venv/bin/pip", "install", *CONSTRAINTS, "nvidia-pytriton")
    env = ENV | {"PATH": f"{tmp_path}/venv/bin:{ENV['PATH']}"}
    command += [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
    with Server(command, cwd=tmp_path, env=env) as server, server.client() as client:
        chat = [{"role": "user", "content": "What is a black hole?"}]
        assert client.generate(chat, "pirate", temperature=0).text.startswith("Arr")
