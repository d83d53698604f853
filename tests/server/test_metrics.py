"""The metrics on Triton's port, the router's totals, and `loraplex top`."""

import contextlib
import shutil

import pytest

from loraplex.launch.cli import main
from loraplex.serving.metric_families import FAMILIES, PREFIX
from loraplex_client import NotFoundError
from tests.support.server import Server, wait_for
from tests.support.tiny import random_prompt

pytestmark = pytest.mark.slow

ODD = 'a"b\\[red]\x1b[2J\n'


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    own = tiny.copy(tmp_path_factory.mktemp("metrics"))
    shutil.copytree(own.adapters / "q-v", own.adapters / ODD)
    for number in range(260):
        (own.adapters / f"n{number}").symlink_to("q-v")
    with Server.serve(own, "--memory=300KiB", "--max-running=1", "--max-batch-tokens=16") as server:
        yield server


def test_counters_follow_the_requests(watched):
    with watched.client() as client:
        for name in ("full", "full", "wide", None, "q-v:0.5"):
            client.generate(random_prompt(40), name, max_tokens=5, ignore_eos=True)
        client.generate([5], "q-v:1+team/mlp:1", max_tokens=5, ignore_eos=True)
        with pytest.raises(NotFoundError):
            client.generate([5], "nobody")
        info = client.info()
    wait_for(lambda: watched.metric("requests_total", adapter="(other)", outcome="NOT_FOUND"))
    wait_for(lambda: watched.metric("step_seconds_count") == info["steps"])
    # These totals come from a snapshot that may be a round older than the counts above.
    wait_for(lambda: watched.metric("adapter_loads_total") == info["adapter_loads"])
    pool = info["pages"] * info["page_bytes"]
    wait_for(lambda: watched.metric("pool_bytes") == pool)
    for name, labels, value in [
        ("requests_total", {"adapter": "full", "outcome": "ok"}, 2),
        ("requests_total", {"adapter": "(mix)"}, 1),
        ("prompt_tokens_total", {"adapter": "full"}, 80),
        ("output_tokens_total", {"adapter": ""}, 5),
        ("prefix_hit_tokens_total", {}, 32),
        ("adapter_loads_total", {}, 4),
        ("first_token_seconds_count", {}, 6),
        ("between_tokens_seconds_count", {}, 6),
        ("step_adapters_bucket", {"le": "2"}, info["steps"]),
    ]:
        assert watched.metric(name, **labels) == value, name
    assert watched.metric("adapter_evictions_total", tier="pool") > 0
    for name, family in FAMILIES.items():
        suffix = "_count" if family.buckets else ""
        labels = next(s.labels for s in watched.samples() if s.name == PREFIX + name + suffix)
        assert set(labels) == {"model", "process", *family.labels}


def test_the_router_sees_who_runs_and_who_waits(watched):
    def seen():
        samples = {
            s.name: s for s in watched.samples(watched.gateway) if s.name.startswith("vllm:")
        }
        labels = samples["vllm:lora_requests_info"].labels
        assert int(labels["max_lora"]) > 0
        return (
            *(samples[f"vllm:num_requests_{state}"].value for state in ("running", "waiting")),
            *(labels[f"{state}_lora_adapters"] for state in ("running", "waiting")),
            0 < samples["vllm:kv_cache_usage_perc"].value <= 1,
        )

    with contextlib.ExitStack() as stack:
        for name, expected in [
            ("q-v", (1, 0, "q-v", "", True)),
            ("team/mlp", (1, 1, "q-v", "team/mlp", True)),
        ]:
            body = {"model": name, "prompt": [5], "n": 128, "max_tokens": 300, "ignore_eos": True}
            stack.enter_context(watched.raw_post("/v1/completions", body))
            wait_for(lambda expected=expected: seen() == expected)
    wait_for(lambda: seen() == (0, 0, "", "", False))
    wait_for(lambda: sum(s.name == f"{PREFIX}lora_requests_info" for s in watched.samples()) == 1)


def test_names_stay_text_and_their_number_is_bounded(watched, capsys):
    with watched.client() as client:
        client.generate([5], ODD, max_tokens=50, ignore_eos=True)
        wait_for(lambda: watched.metric("requests_total", adapter='a"b\\[red]?[2J?'))
        assert main(["top", "--url", f"127.0.0.1:{watched.metrics_port}", "--interval=0.1"]) == 0
        shown = capsys.readouterr().out
        assert 'a"b\\[red]?[2J?' in shown
        assert "pool: kv" in shown

        for number in range(260):
            client.generate([5], f"n{number}", max_tokens=1)
    wait_for(lambda: watched.metric("requests_total", adapter="(other)", outcome="ok"))
    names = {s.labels["adapter"] for s in watched.samples() if "adapter" in s.labels}
    assert len(names - {"", "(other)", "(mix)"}) == 256
