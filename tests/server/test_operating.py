"""Versions, trainers, tenants, usage and the log, against the real server."""

import json
import shutil
from itertools import islice
from types import SimpleNamespace

import httpx
import openai
import pytest

from examples.reinforce import train
from loraplex.launch.cli import main
from tests.support.judge import TOLERANCE
from tests.support.server import wait_for
from tests.support.tiny import random_prompt

ROLLOUT = {
    "temperature": 0,
    "max_tokens": 4,
    "ignore_eos": True,
    "logprobs": 1,
    "return_token_ids": True,
}
ENDLESS = {"prompt": [5], "n": 64, "max_tokens": 300, "ignore_eos": True}


def command(server, *words, key="admin"):
    return main([*map(str, words), "--url", server.gateway, f"--api-key={key}-key"])


def check(server, key, name, source, **more):
    """That the name gives PEFT's answer for that adapter. Returns the version that answered."""
    reply = server.call(key, "/v1/completions", {"model": name, "prompt": [5], **ROLLOUT, **more})
    (choice,) = reply.raise_for_status().json()["choices"]
    answer = SimpleNamespace(token_ids=choice["token_ids"], **choice["logprobs"])
    server.tiny.judge.check(source, [5], answer)
    return reply.json().get("adapter_version")


def test_a_tenant_pushes_splits_and_rolls_back_under_its_own_prefix(operated, capsys):
    for source in ("full", "wide"):
        assert (
            command(
                operated, "adapters", "push", operated.tiny.adapters / source, "acme/s", key="acme"
            )
            == 0
        )
    assert check(operated, "acme", "acme/s", "wide") == "acme/s@2"
    assert check(operated, "acme", "acme/s@1", "full") == "acme/s@1"
    assert command(operated, "adapters", "rollback", "acme/s", key="acme") == 0
    assert check(operated, "acme", "acme/s", "full") == "acme/s@1"
    versions = operated.call("acme", "GET /admin/adapters/acme/s/versions").json()["data"]
    assert [(x["version"], x["current"]) for x in versions] == [(1, True), (2, False)]
    assert versions[0].keys() == {"version", "digest", "created", "current"}

    assert (
        command(operated, "adapters", "alias", "acme/prod", "acme/s@1=1", "acme/s@2=1", key="acme")
        == 0
    )

    def side(user):
        body = {
            "model": "acme/prod",
            "prompt": [[5]] * 8,
            "user": user,
            "temperature": 0,
            "max_tokens": 4,
        }
        reply = operated.call("acme", "/v1/completions", body).json()
        assert len({choice["text"] for choice in reply["choices"]}) == 1
        return reply["adapter_version"]

    sides = [side(f"u{number}") for number in range(8)]
    assert (sides, {*sides}) == (
        [side(f"u{number}") for number in range(8)],
        {"acme/s@1", "acme/s@2"},
    )
    side(None)
    capsys.readouterr()
    assert command(operated, "adapters", key="acme") == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert names == ["NAME", "acme/prod", "acme/s", "q-v"]


@pytest.mark.parametrize(
    ("key", "route", "body", "status"),
    [
        ("acme", "PUT /admin/adapters/q-v", None, 403),
        ("acme", "DELETE /admin/adapters/acme%2F..%2Fq-v", None, 400),
        ("acme", "GET /admin/adapters/full/versions", None, 403),
        ("acme", "PUT /admin/aliases/acme/x", {"targets": {"full": 1}}, 404),
        ("acme", "PUT /admin/aliases/acme/x", {"targets": {"loraplex": 1}}, 403),
        ("acme", "/v1/completions", {"prompt": "a"}, 403),
        (
            "acme",
            "/v1/messages",
            {"model": "loraplex", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
            403,
        ),
        ("acme", "/v1/completions", {"model": "q-v", "prompt": "a", "tenant": "all"}, 400),
        ("acme", "GET /admin/usage?tenant=all", None, 403),
        ("acme", "/v1/unload_lora_adapter", {"lora_name": "q-v"}, 403),
        ("all", "/admin/adapters/full/rollback", {}, 403),
        ("admin", "/admin/adapters/full/rollback", {}, 400),
        ("admin", "GET /admin/adapters/nobody/versions", None, 404),
        ("admin", "PUT /admin/aliases/x", {"targets": {"full": 0}}, 400),
        ("admin", "PUT /admin/aliases/x", {"targets": {"full@7": 1}}, 404),
        ("admin", "PUT /admin/aliases/full", {"targets": {"q-v": 1}}, 400),
        ("admin", "DELETE /admin/aliases/nobody", None, 404),
        ("admin", "GET /admin/usage?tennant=a", None, 400),
        ("admin", "/v1/unload_lora_adapter", {"lora_name": "q-v"}, 400),
    ],
)
def test_what_is_refused(operated, key, route, body, status):
    reply = operated.call(key, route, body)
    assert (reply.status_code, "x-request-id" in reply.headers) == (status, True), reply.text


def test_a_trainer_loads_each_checkpoint_from_under_the_root(operated):
    runs, adapters = operated.home / "runs", operated.tiny.adapters

    def load(path, name="policy"):
        return operated.call(
            "admin", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path)}
        )

    config = operated.call("admin", "GET /server_info?config_format=json").json()["vllm_config"]
    assert config["parallel_config"]["data_parallel_size"] == 1
    for number, source in enumerate(("full", "q-v"), 1):
        shutil.copytree(adapters / source, runs / "last")
        assert operated.call("admin", "/pause?mode=keep").is_success
        assert load(runs / "last").text.startswith("Success")
        shutil.rmtree(runs / "last")
        assert (
            check(operated, "all", "policy", source, top_k=0, cache_salt="v") == f"policy@{number}"
        )
    (runs / "out").symlink_to(adapters / "full")
    shutil.copytree(
        adapters / "full", runs / "links", copy_function=lambda a, b: (runs / b).symlink_to(a)
    )
    for path in (adapters / "full", "../adapters/full", "out", "links"):
        assert "not under --load-from" in load(path).json()["error"]["message"]
    assert load("nothing").status_code == 404
    assert "load_inplace" in load(shutil.copytree(adapters / "q-v", runs / "b"), "full").text
    for status in (200, 404):
        assert (
            operated.call("admin", "/v1/unload_lora_adapter", {"lora_name": "policy"}).status_code
            == status
        )


def test_the_fields_that_trainers_send(operated):
    tiny, prompt = operated.tiny, random_prompt(9)
    body = {"model": "full", "prompt": prompt, "prompt_logprobs": 0, "n": 2, **ROLLOUT}
    reply = operated.call("all", "/v1/completions", body | {"return_tokens_as_token_ids": True})
    for choice in reply.json()["choices"]:
        assert choice["prompt_token_ids"] == prompt
        assert choice["logprobs"]["tokens"] == [f"token_id:{x}" for x in choice["token_ids"]]
        scores = [
            x[str(token)]["logprob"]
            for token, x in zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        ]
        expected, _ = tiny.judge.score("full", prompt[:1], prompt[1:])
        assert scores == pytest.approx(expected.tolist(), abs=TOLERANCE)

    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]
    for fields, text in [
        ({"messages": chat, "continue_final_message": True}, "<s>user: a<end>assistant: the"),
        ({"messages": chat[:1], "add_generation_prompt": False}, "<s>user: a<end>"),
        ({"messages": chat[:1], "add_special_tokens": True}, "<s><s>user: a<end>assistant:"),
        ({"prompt": "the", "add_special_tokens": False}, "the"),
    ]:
        route = "/v1/completions" if "prompt" in fields else "/v1/chat/completions"
        reply = operated.call(
            "all", route, fields | {"max_tokens": 1, "return_token_ids": True}
        ).json()
        token_ids = (reply["choices"][0] if "prompt" in fields else reply)["prompt_token_ids"]
        assert tiny.tokenizer.decode(token_ids) == text
        assert operated.call("all", "/tokenize", fields).json()["tokens"] == token_ids


def test_limits_are_answered_with_429_and_openais_headers(operated):
    body = {"prompt": [5], "max_tokens": 30, "ignore_eos": True}
    replies = [operated.call("slow", "/v1/completions", body) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["1", "0", "0"]
    assert 0 < int(replies[2].headers["retry-after"]) <= 30
    with operated.openai("brief-key") as ai:
        ai.completions.create(model="loraplex", prompt=[5] * 40, max_tokens=1)
        with pytest.raises(openai.RateLimitError, match="tokens_per_minute"):
            ai.responses.create(input="a")
    with (
        operated.openai("single-key") as ai,
        ai.completions.create(model="loraplex", prompt="", stream=True, extra_body=ENDLESS),
    ):
        assert "max_open_requests" in operated.call("single", "/v1/completions", body).text
        assert operated.call("all", "/v1/completions", body).is_success
    wait_for(lambda: operated.call("single", "/v1/completions", body).is_success)


def test_usage_is_what_every_protocol_reported_and_the_log_holds_no_secret(operated, capsys):
    chat = {
        "model": "full",
        "messages": [{"role": "user", "content": "private fox " * 5}],
        "max_tokens": 5,
    }
    expected = [0, 0, 0]
    for route, body, names in [
        ("/v1/chat/completions", chat | {"n": 3}, ("prompt_tokens", "completion_tokens")),
        (
            "/v1/completions",
            {"model": "full", "prompt": ["private", "b"], "n": 2},
            ("prompt_tokens", "completion_tokens"),
        ),
        (
            "/v1/responses",
            {"model": "full", "input": "private", "max_output_tokens": 4},
            ("input_tokens", "output_tokens"),
        ),
        ("/v1/messages", chat, ("input_tokens", "output_tokens")),
    ]:
        usage = (reply := operated.call("billed", route, body)).json()["usage"]
        cached = usage.get("cache_read_input_tokens", 0)
        own = (usage[names[0]] + cached, cached, usage[names[1]])
        expected = [total + count for total, count in zip(expected, own, strict=True)]
    assert operated.call("billed", "/v1/chat/completions", chat | {"n": 0}).status_code == 400
    (row,) = operated.call("billed", "GET /admin/usage").json()["data"]
    assert (row["tenant"], row["model"], row["requests"], expected[1] > 0) == (
        "billed",
        "full",
        4,
        True,
    )
    assert [row[f"{kind}_tokens"] for kind in ("prompt", "cached", "completion")] == expected

    with (
        operated.openai("billed-key") as ai,
        ai.completions.create(model="q-v", prompt="", stream=True, extra_body=ENDLESS) as stream,
    ):
        next(stream)
    (cut,) = wait_for(lambda: operated.call("billed", "GET /admin/usage?model=q-v").json()["data"])
    assert (cut["prompt_tokens"], 0 < cut["completion_tokens"] < 64 * 300) == (1, True)
    assert command(operated, "usage", "--tenant=billed", "--json") == 0
    assert json.loads(capsys.readouterr().out) == [row, cut]

    assert command(operated, "adapters", "alias", "logged", "full") == 0
    operated.call("admin", "GET /admin/usage")  # which waits for the journal
    text = (operated.home / "log").read_text()
    lines = {line["request_id"]: line for line in map(json.loads, text.splitlines())}
    own = lines[reply.headers["x-request-id"]]
    assert (own["tenant"], own["route"], own["completion_tokens"]) == (
        "billed",
        "POST /v1/messages",
        usage["output_tokens"],
    )
    assert any(line["cancelled"] and line["tenant"] == "billed" for line in lines.values())
    assert any(
        line.get("name") == "logged" and line["targets"] == {"full": 1} for line in lines.values()
    )
    assert ("private" in text, "-key" in text) == (False, False)


def test_the_commands_need_only_the_gateways_url_and_a_key(operated, capsys):
    def output(*words, key="acme"):
        assert command(operated, *words, key=key) == 0
        return capsys.readouterr().out

    greedy = ["generate", "the fox", "-a", "q-v", "--temperature=0", "--max-tokens=9"]
    for more in ([], ["--raw"]):
        assert main([*greedy, *more, "--url", operated.url()]) == 0
        assert capsys.readouterr().out == output(*greedy, *more)
    assert output("models").split()[5:8] == ["loraplex", "ready", "320"]
    assert "3 requests over 1 adapters" in output(
        "bench", "--requests=3", "--new-tokens=2", "--adapters=q-v"
    )
    assert "running" in output("top", "--once", "--interval=0.01")
    for key, words in (("wrong", "--api-key"), ("acme", "no adapter 'full'")):
        assert command(operated, "generate", "a", "-a", "full", key=key) == 1
        assert words in capsys.readouterr().err


def test_the_example_learns_by_reinforcement(operated):
    def low_ids(answer):
        return sum(token < 100 for token in answer) / len(answer)

    folder, headers = operated.home / "runs" / "rl", {"authorization": "Bearer admin-key"}
    with httpx.Client(base_url=operated.gateway, headers=headers, trust_env=False) as http:
        run = train(http, operated.tiny.model, folder, ["a", "the fox", "one"], low_ids, 0.02)
        steps = [*islice(run, 12)]
    assert steps[-1].reward > steps[0].reward + 0.2
    assert max(step.drift for step in steps) < TOLERANCE
