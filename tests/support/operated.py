"""A server with tenants, usage, a log and a trainer's folder, which several files share."""

import contextlib
import shutil

import httpx
import transformers

from tests.support.server import Server
from tests.support.tasks import lora, train

KEYS = """
[tenants.acme]
keys = ["acme-key", "acme-key-2"]
adapters = ["acme/*", "q-v"]
base_model = false
push = true

[tenants.all]
keys = ["all-key"]
adapters = ["*"]

[tenants.billed]
keys = ["billed-key"]
adapters = ["*"]

[tenants.slow]
keys = ["slow-key"]
requests_per_minute = 2

[tenants.brief]
keys = ["brief-key"]
tokens_per_minute = 10

[tenants.single]
keys = ["single-key"]
max_open_requests = 1
"""
# It thinks when it is asked to, and shows little, since the context is short.
AGENT_TEMPLATE = (
    "{{ tools | length if tools }}{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
)


@contextlib.contextmanager
def operate(source, home):
    tiny = source.copy(home)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.chat_template = AGENT_TEMPLATE
    tokenizer.save_pretrained(shutil.copytree(tiny.adapters / "q-v", tiny.adapters / "agent"))
    train(tiny, "moods", lora("SEQ_CLS"), ["sad", "<b>glad</b>"])
    (home / "keys.toml").write_text(KEYS)
    (home / "runs").mkdir()
    flags = ["--admin-key=admin-key", "--memory=8MiB", "--max-batch-tokens=64"]
    places = {"keys": "keys.toml", "state": "state", "request-log": "log", "load-from": "runs"}
    with Server.serve(
        tiny, *flags, *(f"--{x}={home / name}" for x, name in places.items())
    ) as server:
        server.tiny, server.home = tiny, home
        with httpx.Client(base_url=server.gateway, trust_env=False, timeout=120) as http:

            def call(key, route, body=None, **options):
                method, _, path = route.rpartition(" ")
                headers = {"authorization": f"Bearer {key}-key"} | options.pop("headers", {})
                return http.request(method or "POST", path, json=body, headers=headers, **options)

            server.call = call
            yield server
