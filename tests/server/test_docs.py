"""The snippets of the README and the gateway's pages, as they are written but for the ports."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import LORAPLEX, Server

NAMES = ("README.md", "docs/openai.md", "docs/responses-and-messages.md", "docs/tasks.md")
PAGES = {name: Path(name).read_text() for name in NAMES}
COMMANDS = [
    x
    for page in PAGES.values()
    for x in re.findall(r"(?m)^    ((?:curl|loraplex (?:generate|top)).*)", page)
]
PROGRAMS = [x for page in PAGES.values() for x in re.findall(r"(?s)```python\n(.*?)```", page)]
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}


@pytest.fixture(scope="module")
def documented():
    (line,) = re.findall(r"(?m)^    loraplex (serve .*)", PAGES["README.md"])
    with Server([*LORAPLEX, *shlex.split(line)]) as server:
        yield server


def run(server, command, text):
    text = text.replace("localhost:9000", f"127.0.0.1:{server.openai_port}")
    text = text.replace("localhost:8001", f"127.0.0.1:{server.grpc_port}")
    done = subprocess.run([*command, text], env=ENV, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()
    assert '"error"' not in done.stdout


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:40])
def test_commands(documented, line):
    extra = {
        "loraplex generate": f"--url {documented.url()}",
        "loraplex top": f"--url 127.0.0.1:{documented.metrics_port}",
        "curl": "--fail",
    }
    run(
        documented,
        ["sh", "-c"],
        line + next(f" {x} " for start, x in extra.items() if line.startswith(start)),
    )


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program[:30])
def test_programs(documented, program):
    run(documented, [sys.executable, "-c"], program)


def test_every_link_between_pages_leads_somewhere():
    for page in [Path("README.md"), *Path("docs").rglob("*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page, target)
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
                slugs = [
                    re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
                ]
                assert anchor in slugs, (page, target, anchor)
