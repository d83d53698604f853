"""Several base models on one server, split over ranks, loaded and unloaded."""

import asyncio
import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest

from loraplex.launch.cli import main
from loraplex_client import InvalidArgumentError, LoraplexError, NotFoundError, UnavailableError
from tests.support.baichuan import ASSISTANT, RECORDED, USER, check_recorded
from tests.support.engines import GREEDY
from tests.support.server import LORAPLEX, Server, are_gone, wait_for
from tests.support.tiny import CONTEXT, random_prompt
from tests.support.traffic import check_traffic, staggered

pytestmark = pytest.mark.slow

CONFIG = """
[server]
model_control = true

[defaults]
device = "cpu"
memory = "16MiB"
threads = 1

[models.llama]
model = "{llama.model}"
adapters = "{llama.adapters}"
aliases = {{ prod = "team/mlp", "base-1.0" = "" }}
chat-template = "chat.jinja"
tensor_parallel = 2
memory = "480KiB"

[models."gpt-2.0"]
model = "{gpt2.model}"
adapters = "{gpt2.adapters}"
aliases = {{ prod = "q-v" }}
accumulate_requests = 3
steps_between_polls = 100000
queue_delay_ms = 1.5
max_batch_tokens = 8

[models.baichuan]
model = "{baichuan.model}"
adapters = "{baichuan.adapters}"

[models.baichuan-split]
model = "{baichuan.model}"
adapters = "{baichuan.adapters}"
tensor_parallel = 2

[models.spare]
model = "{llama.model}"
adapters = "{llama.adapters}"
tensor_parallel = 2
load = false

[models.broken]
model = "{llama.model}"
memory = "1KiB"
load = false
"""
LOADED = ["llama", "gpt-2.0", "baichuan", "baichuan-split"]


@pytest.fixture(scope="module")
def several(zoo, recorded_baichuan, tmp_path_factory):
    home = tmp_path_factory.mktemp("several")
    (home / "chat.jinja").write_text("{{ messages[0].content }}!")
    models = {"llama": zoo["llama"], "gpt2": zoo["gpt2"], "baichuan": recorded_baichuan}
    (home / "server.toml").write_text(CONFIG.format(**models))
    with Server([*LORAPLEX, "serve", "--config", home / "server.toml"], LOADED) as server:
        yield server


def ranks_of(client):
    return [psutil.Process(rank["pid"]) for rank in client.info()["ranks"]]


def test_two_base_models_and_their_adapters_answer_at_once(zoo, several):
    names = ["full", "wide", None, "q-v", "full", "team/mlp", "wide"]
    requests = [(name, random_prompt(10 + 9 * i), 150) for i, name in enumerate(names)]
    with ThreadPoolExecutor(2) as pool:
        models = {"llama": "llama", "gpt2": "gpt-2.0"}
        jobs = {
            family: pool.submit(staggered, several, requests, models[family]) for family in models
        }
    for family, job in jobs.items():
        for (name, prompt, _), answer in zip(requests, job.result(), strict=True):
            zoo[family].judge.check(name, prompt, answer)


def test_each_model_has_its_own_aliases_template_and_budget(zoo, several, scheme):
    chat = [{"role": "user", "content": "fox"}]
    with several.client(scheme, "llama") as llama, several.client(scheme, "gpt-2.0") as gpt2:
        for client, family, alias, name in [
            (llama, "llama", "prod", "team/mlp"),
            (llama, "llama", "base-1.0", None),
            (gpt2, "gpt2", "prod", "q-v"),
        ]:
            zoo[family].judge.check(name, [5], client.generate([5], alias, max_tokens=4, **GREEDY))
        with pytest.raises(NotFoundError):
            gpt2.generate([5], "base-1.0")
        assert {"name": "base-1.0", "tier": "base"} in llama.adapters()

        decode = zoo["llama"].tokenizer.decode
        assert decode(llama.tokenize(chat, "base-1.0")) == "fox!"
        assert decode(gpt2.tokenize(chat)) == "<s>user: fox<end>assistant:"
        assert gpt2.count_tokens(chat) == gpt2.generate(chat, max_tokens=1).num_input_tokens
        pools = [
            i["pages"] * i["page_bytes"] * len(i["ranks"]) for i in (llama.info(), gpt2.info())
        ]
        assert pools == pytest.approx([480 * 2**10, 16 * 2**20], rel=0.01)


@pytest.mark.parametrize("model", ["baichuan", "baichuan-split"])
def test_baichuan_equals_its_publishers_code_in_one_batch(several, model):
    async def run():
        async with several.async_client(model=model) as client:
            for name in {case["adapter_id"] for case in RECORDED}:  # loading may outlast the filler
                await client.generate([5], name, max_tokens=1)
            # It keeps the engine busy, so that the others are likely to meet in one batch.
            async with client.stream([5], "all-linear", max_tokens=500, **GREEDY) as filler:
                await anext(filler)
                asks = (
                    client.generate(case["input_ids"], case["adapter_id"], max_tokens=8, **GREEDY)
                    for case in RECORDED
                )
                answers = await asyncio.gather(*asks)
            return (
                answers,
                await client.info(),
                await client.tokenize([{"role": "user", "content": ""}]),
            )

    def have_met():
        answers, info, chat = asyncio.run(run())
        for case, answer in zip(RECORDED, answers, strict=True):
            check_recorded(case, answer)
        assert chat == [USER, ASSISTANT]
        return info["most_adapters_in_a_step"] == 2

    wait_for(have_met, 120)


def test_clients_list_the_models(several, scheme, capsys):
    async def ask():
        async with several.async_client(scheme) as client:
            return await client.models()

    with several.client(scheme) as client:
        assert client.models() == asyncio.run(ask())
        models = {model["name"]: model for model in client.models()}
    assert [models[name]["context_length"] for name in LOADED] == [CONTEXT, CONTEXT, 512, 512]
    assert (models["broken"]["state"], "context_length" in models["broken"]) == (
        "unavailable",
        False,
    )
    assert main(["models", "--url", several.url(scheme)]) == 0
    assert ["gpt-2.0", "ready", "320"] in [
        x.split()[:3] for x in capsys.readouterr().out.split("\n")
    ]


def test_arrivals_are_held_until_enough_wait_and_can_be_cancelled(several):
    async def run():
        async with several.async_client(model="gpt-2.0") as client:

            async def until_held(count):
                async with asyncio.timeout(30):
                    while (info := await client.info())["held"] != count:
                        assert info["running"]

            def ask():
                return asyncio.create_task(client.generate([5], "q-v", max_tokens=1))

            async with client.stream([5], n=128, max_tokens=300, ignore_eos=True) as busy:
                await anext(busy)
                kept, dropped = ask(), ask()
                await until_held(2)
                dropped.cancel()
                await until_held(1)
                assert not kept.done()
                await asyncio.gather(kept, ask(), ask())
                assert (await client.info())["running"]

    asyncio.run(run())


@pytest.mark.parametrize("scheme", ["grpc", pytest.param("http", marks=pytest.mark.sweep)])
def test_models_come_and_go_while_another_serves(zoo, several, scheme):
    done, tiny = threading.Event(), zoo["llama"]

    def keep_asking():
        with several.client(model="gpt-2.0") as client:
            answers = []
            while not done.wait(0.2):
                answers.append(client.generate([5], "full", max_tokens=3, **GREEDY))
            return answers

    with ThreadPoolExecutor(1) as pool, several.client(scheme, "spare") as client:
        background = pool.submit(keep_asking)
        try:
            client.load_model("spare")
            check_traffic(several, tiny.judge, [("full", [5, 6], 5)], model="spare")
            processes = ranks_of(client)
            client.unload_model("spare")
            wait_for(lambda: are_gone(processes))
            with pytest.raises((NotFoundError, UnavailableError)):
                client.generate([5])
            with pytest.raises(LoraplexError, match=r"Raise --memory$"):
                client.load_model("broken")
            for action in (client.load_model, client.unload_model):
                with pytest.raises(NotFoundError):
                    action("nobody")
            url = f"{several.url('http')}/v2/health/ready"
            assert httpx.get(url, trust_env=False, timeout=60).is_success
        finally:
            done.set()
    for answer in background.result():
        zoo["gpt2"].judge.check("full", [5], answer)
    assert several.process.poll() is None


def test_a_reload_keeps_the_metrics(zoo, several):
    with (
        httpx.Client(trust_env=False, timeout=120) as http,
        several.client(model="llama") as client,
    ):
        old, route = ranks_of(client), f"{several.url('http')}/v2"
        config = http.get(f"{route}/models/llama/config").json()
        config["parameters"]["max_running"]["string_value"] = "200"
        body = {"parameters": {"config": json.dumps(config)}}
        http.post(f"{route}/repository/models/llama/load", json=body).raise_for_status()
        wait_for(lambda: are_gone(old))
        zoo["llama"].judge.check("full", [5], client.generate([5], "full", max_tokens=3, **GREEDY))
        metrics = http.get(f"http://127.0.0.1:{several.metrics_port}/metrics").text
    for name in LOADED:
        assert f'nv_inference_request_success{{model="{name}"' in metrics
    assert several.process.poll() is None


def test_model_control_is_off_unless_asked_for(client):
    with pytest.raises(InvalidArgumentError, match="--model-control"):
        client.unload_model("loraplex")
    assert [model["state"] for model in client.models()] == ["ready"]


def test_the_gateway_tells_the_models_apart(zoo, several):
    with several.openai() as ai:
        names = {card.id for card in ai.models.list()}
        assert {*LOADED, "llama/prod", "gpt-2.0/team/mlp", "llama/base-1.0"} <= names

        def digest(name):
            return ai.completions.create(model=name, prompt=[5], max_tokens=1).system_fingerprint

        assert digest("llama/prod") == digest("llama/team/mlp") != digest("gpt-2.0/team/mlp")
        assert digest("llama/full:1+q-v:2") == digest("llama/q-v:2+llama/full:1")
        assert digest("base-1.0") is digest("baichuan") is None
        with pytest.raises(openai.BadRequestError, match=r"gpt-2\.0/prod or llama/prod"):
            digest("prod")
        with pytest.raises(openai.NotFoundError):
            digest("nobody")


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.sweep)]
)
def test_a_dead_or_hung_engine_restarts_its_model_alone(zoo, several, number):
    endless = {"n": 128, "max_tokens": 300, "ignore_eos": True}
    with several.client(model="gpt-2.0") as client, several.client(model="llama") as other:
        (victim,), spared = ranks_of(client), ranks_of(other)
        next(doomed := client.stream([5], **endless))
        with other.stream([5], "q-v", max_tokens=100, **GREEDY) as unharmed:
            first = next(unharmed)
            victim.send_signal(number)
            with pytest.raises(UnavailableError, match="restarting"):
                list(doomed)
            assert sum(len(piece.token_ids) for piece in (first, *unharmed)) == 100
        with several.openai() as ai:
            assert ai.completions.create(model="llama/full", prompt=[5], max_tokens=1).choices

        def answer():
            with contextlib.suppress(UnavailableError):
                return client.generate([5], "full", max_tokens=3, **GREEDY)

        zoo["gpt2"].judge.check("full", [5], wait_for(answer, 240, 0.3))
        assert (ranks_of(other), are_gone([victim])) == (spared, True)
    assert "model gpt-2.0: an engine" in several.log
