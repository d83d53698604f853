"""Runs the guide from training to production, as it is written but for the ports."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import LORAPLEX, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENV = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
ENV |= {"LORAPLEX_ADMIN_KEY": "admin-key"}
END = "-- end of a command --"


def follow(text, folder):
    """Runs the text's commands in one shell, and compares what each prints. Returns their count."""
    blocks = "".join(re.findall(r"(?s)```console\n(.*?)```", text))
    steps = re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", blocks)
    script = "".join(f"{command}\necho '{END}'\n" for command, _ in steps)
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=ENV, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    for (command, shown), printed in zip(steps, done.stdout.split(END)[:-1], strict=True):
        pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("…")))
        assert re.fullmatch(pattern, " ".join(printed.split())), (command, printed)
    return len(steps)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", pytest.param(MODEL, marks=pytest.mark.sweep)])
def test_from_a_trainers_checkpoint_to_a_bill(tiny, tmp_path, model):
    guide = Path("docs/guides/training-to-production.md").read_text()
    guide = guide.replace(MODEL, str(tiny.model) if model == "tiny" else MODEL)
    program, keys = (re.search(rf"(?s)```{x}\n(.*?)```", guide)[1] for x in ("python", "toml"))
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=600)
    (tmp_path / "keys.toml").write_text(keys)
    (tmp_path / "adapters").mkdir()
    before, line, after = re.split(r"(?m)^    loraplex (serve .*)", guide)
    assert follow(before, tmp_path) == 1
    with Server([*LORAPLEX, *shlex.split(line)], cwd=tmp_path, env=ENV) as server:
        after = after.replace("localhost:9000", f"127.0.0.1:{server.openai_port}")
        assert follow(after, tmp_path) == 14
    rows = [row.split(",") for row in (tmp_path / "bill.csv").read_text().splitlines()[1:]]
    assert {(row[0], row[1]) for row in rows} == {('"acme"', '"support"')}
    assert sum(int(row[-1]) for row in rows) == 212
