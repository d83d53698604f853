"""Runs the commands of docs/tools.md against real servers, and fails unless every request succeeds.

Name some tools, such as `aiperf`, to run only their commands.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import perf_analyzer
from benchmarks.workload import MODEL
from examples.local_server import free_ports, local_server
from loraplex.runtime.cache_folder import cache_root
from loraplex_client import Client
from loraplex_client.gateway.metrics import read_samples

ROOT = Path(__file__).resolve().parents[1]
PAGE, ADAPTERS = ROOT / "docs/tools.md", ROOT / "examples/adapters"
LORAPLEX = [sys.executable, "-m", "loraplex"]
NAMES, MIGRATED = ("pirate", "json", "newsflash"), "vllm_model"
# How each tool's commands start. The page's other commands install, or start the server.
TOOLS = {
    "curl": ("curl ",),
    "tritonclient": ("python examples/",),
    "perf_analyzer": ("loraplex bench ", "perf_analyzer "),
    "genai-perf": ("genai-perf profile ",),
    "aiperf": ("aiperf profile ",),
}
_COMMAND_SECONDS, _START_SECONDS, _METRICS_SECONDS = 600, 600, 10


class Ports(NamedTuple):
    http: int
    grpc: int
    metrics: int
    openai: int


DOCUMENTED = Ports(8000, 8001, 8002, 9000)


def read_commands(page: str, tool: str) -> list[str]:
    lines = re.findall(r"(?m)^    (\S.*)", re.sub(r"\\\n\s*", "", page))
    commands = [line for line in lines if line.startswith(TOOLS[tool])]
    if not commands:
        raise SystemExit(f"{PAGE.name} has no command for {tool}.")
    return commands


def install(page: str, tool: str) -> Path:
    """The version that the page names, in an environment of its own. Returns its bin folder."""
    (requirement,) = re.findall(rf"pip install ({tool}==\S+)", page)
    home = cache_root() / "load_tools" / requirement.replace("==", "-")
    if not (home / "installed").exists():
        print(f"Installing {requirement} in {home}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
        pip = [home / "bin/python", "-m", "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, requirement], check=True)
        (home / "installed").touch()
    return home / "bin"


@contextlib.contextmanager
def native_server() -> Iterator[Ports]:
    ports = Ports(*free_ports(4))
    flags = [f"--{name}-port={port}" for name, port in ports._asdict().items()]
    with local_server(MODEL, ADAPTERS, *flags):
        yield ports


@contextlib.contextmanager
def migrated_server(scratch: Path) -> Iterator[Ports]:
    """The same adapters, by way of the files that Triton's vLLM backend would have."""
    old, new = scratch / MIGRATED / "1", scratch / "repository"
    old.mkdir(parents=True)
    (old / "model.json").write_text(json.dumps({"model": MODEL, "enable_lora": True}))
    (old / "multi_lora.json").write_text(json.dumps({x: str(ADAPTERS / x) for x in NAMES}))
    subprocess.run([*LORAPLEX, "init", "--from-vllm", old, "-o", new], check=True)
    ports, log = Ports(*free_ports(4)), scratch / "triton.log"
    command = [*LORAPLEX, "tritonserver", f"--model-repository={new}"]
    for name in ("http", "grpc", "metrics"):
        command += [f"--{name}-address=127.0.0.1", f"--{name}-port={getattr(ports, name)}"]
    deadline = time.monotonic() + _START_SECONDS
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            with Client(f"http://127.0.0.1:{ports.http}", MIGRATED) as client:
                while not client.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise SystemExit(f"{log.read_text()}\nThe server did not start.")
                    time.sleep(0.2)
            yield ports
        finally:
            process.terminate()


def count_ended(ports: Ports) -> Counter[tuple[str, str]]:
    """Requests by adapter and outcome, as the server has counted them."""
    counts: Counter[tuple[str, str]] = Counter()
    for sample in read_samples(httpx.get(f"http://127.0.0.1:{ports.metrics}/metrics").text):
        if sample.name == "loraplex_requests_total":
            counts[sample.labels["adapter"], sample.labels["outcome"]] += int(sample.value)
    return counts


def expected_ended(command: str) -> Counter[tuple[str, str]]:
    """Shared equally among the adapters that the command names, or all if they are in a file."""
    if command.startswith("loraplex bench"):
        return Counter()
    count = int(match[1]) if (match := re.search(r"--request-count (\d+)", command)) else 1
    names = [name for name in NAMES if re.search(rf"(?<![.\w]){name}\b", command)] or NAMES
    return Counter({(name, "ok"): count // len(names) for name in names})


def reported_complete(tool: str, output: str, folder: Path) -> int:
    """Requests that the tool itself saw succeed. Its exit status does not always tell."""
    if tool == "perf_analyzer":
        return sum(map(int, re.findall(r"Request count: (\d+)", output)))
    if tool in ("genai-perf", "aiperf"):
        (file,) = folder.glob("artifacts/*/profile_export_*perf.json")
        report = json.loads(file.read_text())
        return 0 if report.get("error_summary") else int(report["request_count"]["avg"])
    return int(bool(output.strip()) and '{"error"' not in output)


def run(tool: str, command: str, ports: Ports, path: str, folder: Path) -> None:
    print(f"$ {command}", flush=True)
    moved = dict(zip(DOCUMENTED, ports, strict=True))
    words = shlex.split(
        re.sub(r"localhost:(\d+)", lambda m: f"127.0.0.1:{moved[int(m[1])]}", command)
    )
    if words[0] == "python":
        words[:2] = [sys.executable, str(ROOT / words[1])]
    elif words[0] == "loraplex":
        words[:1] = LORAPLEX
    before, expected = count_ended(ports), expected_ended(command)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            options = {"cwd": folder, "env": os.environ | {"PATH": path}, "stderr": log}
            subprocess.run(words, stdout=log, timeout=_COMMAND_SECONDS, check=True, **options)
        except subprocess.SubprocessError as error:
            log.seek(0)
            raise SystemExit(f"{log.read()}\n{error}") from None
        log.seek(0)
        output = log.read()
    deadline = time.monotonic() + _METRICS_SECONDS  # the server updates its metrics in batches
    while (ended := count_ended(ports) - before) != expected and time.monotonic() < deadline:
        time.sleep(0.2)
    reported = reported_complete(tool, output, folder)
    if ended != expected or reported != expected.total():
        raise SystemExit(
            f"{output}\nExpected {dict(expected)}. The server counted {dict(ended)}, "
            f"and {tool} reported {reported} as complete."
        )
    print("  ok", *(f"{name}: {count}" for (name, _), count in ended.items()), sep=", ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"of {', '.join(TOOLS)}")
    tools, page = parser.parse_args().tools or list(TOOLS), PAGE.read_text()
    if unknown := set(tools) - TOOLS.keys():
        parser.error(f"no such tool: {', '.join(unknown)}")
    # perf_analyzer is first, since genai-perf's environment may hold another.
    folders = [perf_analyzer.fetch().parent] if {"perf_analyzer", "genai-perf"} & {*tools} else []
    folders += [install(page, tool) for tool in tools if tool in ("genai-perf", "aiperf")]
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    commands = [(tool, command) for tool in tools for command in read_commands(page, tool)]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for is_migrated, server in ((False, native_server()), (True, migrated_server(scratch))):
            own = [pair for pair in commands if (f"-m {MIGRATED} " in pair[1]) == is_migrated]
            if own:
                with server as ports:
                    for tool, command in own:
                        # A report of an earlier command must not pass for this one's.
                        shutil.rmtree(scratch / "artifacts", ignore_errors=True)
                        run(tool, command, ports, path, scratch)
    print(f"All {len(commands)} commands completed their requests.")


if __name__ == "__main__":
    main()
