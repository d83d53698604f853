"""Records a release into releases/VERSION. In a checkout of that release, run:

    python -m tests.compatibility.record

First add what is new in it to the examples below. A release's record never changes afterwards.
"""

import contextlib
import json
import os
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

import loraplex
from tests.compatibility import release, surface
from tests.compatibility.release import ADAPTER, KEYS
from tests.support.server import LORAPLEX, wait_for
from tests.support.tiny import save_adapter, save_model

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
FILES = {
    "server.toml": """\
[server]
host = "127.0.0.1"
triton-host = "127.0.0.1"
http_port = 8000
grpc_port = 8001
metrics_port = 8002
openai_port = 9000
model_control = true
keys = "keys.toml"
allowed_origins = "https://app.example"
max_upload = "1MiB"
drain_seconds = 5

[defaults]
device = "cpu"
memory = "1MiB"
max-queue = 64

[models.chat]
model = "model"
adapters = "adapters"
aliases = { prod = "team/pushed", plain = "" }
pin = ["prod"]
weight = ["team/*=2"]
instances = 1
queue_delay_ms = 0.5

[models."spare-1.0"]
model = "model"
load = false
""",
    "keys.toml": """\
"team-key" = ["team/*"]
"prod-key" = "prod"
"by-model-key" = { chat = ["team/*"] }
""",
    "chat.jinja": "{% for m in messages %}{{ m.role }} says {{ m.content }}<end>{% endfor %}",
    "vllm/config.pbtxt": 'backend: "vllm"\ninstance_group [ { count: 1 kind: KIND_MODEL } ]\n',
    "vllm/1/model.json": '{"model": "model", "enable_lora": "true", "max_num_seqs": 8}\n',
    "vllm/1/multi_lora.json": '{"tuned": "adapters/team/pushed"}\n',
}
INITS = [
    "init model --name stored --adapters adapters --adapter prod=team/pushed --pin prod "
    "--chat-template chat.jinja --device cpu --memory 1MiB --dtype float32 --timeout 900",
    "init --from-vllm vllm --name stored-vllm --device cpu --memory 1MiB",
]
SAMPLING = {
    **{"max_tokens": 2, "fill_context": True, "min_tokens": 1, "temperature": 0.5, "top_p": 0.9},
    **{"top_k": 5, "min_p": 0.1, "seed": 1, "n": 2, "repetition_penalty": 1.1, "stop": ["x"]},
    **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"5": 1.5}},
    **{"stop_token_ids": [7], "ignore_eos": True, "logprobs": 2, "prompt_logprobs": 2},
    **{"cache_salt": "salt", "json_schema": {"type": "boolean"}, "regex": "a+", "choice": ["a"]},
    **{"timeout_s": 600, "chat_template_kwargs": {"mood": "glad"}, "adapter_patterns": ["team/*"]},
    **{"adapter_id": ADAPTER, "lora_name": ADAPTER},
}


def calls():
    def gateway(route, body=None, key=KEYS["LORAPLEX_API_KEY"]):
        return {"port": "gateway", "route": route, "key": key, "body": body}

    def triton(body, route="stored/generate"):
        return {"port": "triton", "route": f"POST /v2/models/{route}", "key": "none", "body": body}

    def control(op, **fields):
        return triton({"control": json.dumps({"op": op, **fields})})

    model, admin = {"model": f"chat/{ADAPTER}"}, KEYS["LORAPLEX_ADMIN_KEY"]
    # The bias fixes the token, which is a key in the log-probabilities.
    fixed = {"max_tokens": 3, "temperature": 0, "logit_bias": {"70": 100}}
    messages = [{"role": "user", "content": "fox"}]
    text, chat = model | fixed | {"prompt": "fox"}, model | fixed | {"messages": messages}
    own = ("fill_context", "prompt_logprobs", "chat_template_kwargs", "logprobs", "logit_bias")
    own += ("json_schema", "regex", "choice", "adapter_patterns", "adapter_id", "lora_name")
    passed_on = {key: value for key, value in SAMPLING.items() if key not in own}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    native = {"text_input": "fox", "adapter_id": ADAPTER, "max_tokens": 3, "ignore_eos": True}
    returns = ("finish_reason", "cumulative_logprob", "num_input_tokens", "num_output_tokens")
    vllm = {f"return_{name}": True for name in (*returns, "logprobs")}
    return [
        gateway("GET /health"),
        gateway("GET /v1/models"),
        gateway(f"GET /v1/models/chat/{ADAPTER}"),
        gateway("POST /v1/completions", text | {"logprobs": 0}),
        gateway("POST /v1/completions", text | stream),
        gateway("POST /v1/chat/completions", chat | {"logprobs": True, "top_logprobs": 1}),
        gateway("POST /v1/chat/completions", chat | stream),
        gateway("POST /v1/completions", text | passed_on | {"guided_regex": "a+", "user": "me"}),
        gateway("POST /v1/chat/completions", chat | {"response_format": {"type": "json_object"}}),
        gateway("POST /tokenize", model | {"prompt": "fox"}),
        gateway("POST /detokenize", model | {"tokens": [70]}),
        *(gateway("POST /v1/completions", text, f"{x}-key") for x in ("team", "by-model", "prod")),
        gateway("POST /v1/completions", text | {"model": "chat/prod"}, "prod-key"),
        gateway("POST /v1/completions", text, "unknown-key"),
        gateway("PUT /admin/adapters/chat/other"),
        gateway("PUT /admin/adapters/chat/other", key=admin),
        gateway("DELETE /admin/adapters/chat/other", key=admin),
        triton(native | {"logprobs": 1, "prompt_logprobs": 1}),
        # One token, since a response that merges several has lists in place of numbers.
        triton(native | {"stream": True, "max_tokens": 1}, "stored/generate_stream"),
        triton({"text_input": "fox", "lora_name": "tuned"} | vllm, "stored-vllm/generate"),
        control("info"),
        control("adapters"),
        control("tokenize", messages=messages),
        control("detokenize", token_ids=[70]),
    ]


def run(*words):
    subprocess.run([*LORAPLEX, *map(str, words)], check=True, env=os.environ | KEYS)


def make_home(home):
    """The adapter is there from the start, since it is pinned. A push then replaces it."""
    for name, text in FILES.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    with contextlib.chdir(home):  # so that no file names this folder
        save_model(Path("model"), "llama", SIZES | {"tie_word_embeddings": True}, torch.bfloat16)
        for folder in ("../trained", f"adapters/{ADAPTER}"):
            save_adapter(folder, "model", {"r": 2, "target_modules": ["q_proj", "down_proj"]})
        for line in INITS:
            run(*line.split(), "-o", "repository")


def observe(home):
    with release.serve(home) as server:
        run("adapters", "push", home.parent / "trained", f"chat/{ADAPTER}", "--url", server.gateway)
        answers = [call | release.repeat(call, server, home) for call in calls()]
        wait_for(lambda: server.metric("requests_total", model="stored-vllm"))
        urls = release.metrics_urls(server)
        return {
            "calls": answers,
            "metrics": {port: sorted(release.metrics(url)) for port, url in urls.items()},
            "sampling": SAMPLING,
        }


def main():
    root = Path(loraplex.__file__).parents[2]
    target = Path(__file__).with_name("releases") / version("loraplex")
    with tempfile.TemporaryDirectory() as scratch:
        make_home(home := Path(scratch, "home"))
        records = observe(home)
        release.copy_home(home, target / "home", home, release.HOME)
    records |= {
        "api": {package: surface.describe_package(package) for package in surface.PACKAGES},
        "commands": surface.describe_commands(release.scripts(root)),
        "inits": INITS,
    }
    for name, record in records.items():
        (target / f"{name}.json").write_text(compact(record) + "\n")


def compact(value, indent=""):
    """JSON with a line for each fact, and not for each word."""
    if len(line := json.dumps(value)) <= 140 or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        items = [compact(item, inner) for item in value]
    else:
        items = [f"{json.dumps(key)}: {compact(item, inner)}" for key, item in value.items()]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"


if __name__ == "__main__":
    main()
