"""The load generator."""

import json
from collections import Counter

import numpy as np
import pytest

from loraplex.launch.cli import main
from loraplex_client.load import Timing, Workload, summarise

NAMES = [f"a{i}" for i in range(4)]


@pytest.mark.parametrize(
    ("mix", "shares"),
    [
        ("identical", [1, 0, 0, 0]),
        ("uniform", [0.25] * 4),
        ("distinct", [0.25] * 4),
        ("zipf", [0.48, 0.24, 0.16, 0.12]),
        ("base", [0] * 4),
    ],
)
def test_each_mix(mix, shares):
    plan = Workload(4000, mix=mix, prompt_tokens=1).plan(NAMES, 1000)
    counts = Counter(planned.adapter for planned in plan)
    assert [counts[name] / 4000 for name in NAMES] == pytest.approx(shares, abs=0.025)
    assert (len({planned.adapter for planned in plan[:4]}) == 4) == (mix == "distinct")


def test_poisson_gaps_are_exponential():
    gaps = np.diff([p.arrival for p in Workload(4000, rate=20, prompt_tokens=1).plan(NAMES, 99)])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.06)


def test_the_summary_leaves_out_what_failed():
    timings = [Timing("a", 1, [1.5, 2, 3]), Timing(None, 2, [5]), Timing("b", 2, [2.1], "lost")]
    summary = summarise(timings)
    assert (summary["requests"], summary["adapters"], summary["errors"]) == (2, 1, {"lost": 1})
    assert (summary["seconds"], summary["output_tokens_per_second"]) == (4, 1)
    spreads = summary["latency_ms"]
    assert (spreads["first_token"]["p50"], spreads["between_tokens"]["p100"]) == (1750, 1000)


@pytest.mark.parametrize("arrivals", [["--concurrency", "2"], ["--rate", "50"]], ids=str)
def test_against_the_real_server(server, scheme, tmp_path, capsys, arrivals):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.png")]
    sizes = ["--requests", "8", "--new-tokens", "5", "--adapters", "*l*"]
    assert main(["bench", "--url", server.url(scheme), *sizes, *arrivals, *files]) == 0
    assert "8 requests over 2 adapters" in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    timings = json.loads((tmp_path / "run.json").read_text())["timings"]
    assert [len(timing["tokens"]) for timing in timings] == [5] * 8
    if "--concurrency" in arrivals:
        open_at = [sum(t["sent"] <= x["sent"] < t["tokens"][-1] for t in timings) for x in timings]
        assert max(open_at) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-tokens", "9999", "--requests", "2"], "2 requests failed, as with INVALID_ARG"),
        (["--adapters", "nobody"], "needs adapters"),
        (["--json", "/no/such/folder/x"], "cannot write"),
        (["--plot", "x.doc"], "must end in"),
    ],
)
def test_failures_are_reported(server, capsys, flags, message):
    assert main(["bench", "--url", server.url(), *flags]) == 1
    assert message in capsys.readouterr().err


def test_the_input_for_perf_analyzer(server, tmp_path):
    flags = [
        "--requests",
        "5",
        "--prompt-tokens",
        "3",
        "--perf-analyzer-input",
        str(tmp_path / "in"),
    ]
    assert main(["bench", "--url", server.url(), *flags]) == 0
    entries = json.loads((tmp_path / "in").read_text())["data"]
    assert [e["adapter_id"][0] for e in entries] == ["full", "q-v", "team/mlp", "wide", "full"]
    assert entries[0]["input_ids"]["shape"] == [3]
