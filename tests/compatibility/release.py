"""A recorded release: unpacking its files, serving them, and repeating its calls."""

import contextlib
import io
import json
import os
import shutil
import tarfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import HANG_SECONDS, LORAPLEX, Server

RELEASES = sorted(Path(__file__).with_name("releases").glob("*"))
# Stands in stored files for the folder in which they were made.
HOME = "/srv/loraplex"
ADAPTER = "team/pushed"
KEYS = {"LORAPLEX_API_KEY": "api-key", "LORAPLEX_ADMIN_KEY": "admin-key"}


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def scripts(root):
    """The entry points of the checkout in that folder."""
    projects = (tomllib.loads((root / x / "pyproject.toml").read_text()) for x in (".", "client"))
    return {name: entry for x in projects for name, entry in x["project"]["scripts"].items()}


def copy_home(source, target, old, new):
    """`init` writes absolute paths, which must follow the files."""
    shutil.copytree(source, target)
    for config in target.glob("repository/*/config.pbtxt"):
        config.write_text(config.read_text().replace(str(old), str(new)))
    return target


@contextlib.contextmanager
def serve(home):
    """One Triton for the TOML file's model, and for the stored repository's, loaded beside it."""
    command = [*LORAPLEX, "serve", "--config", home / "server.toml"]
    with Server(command, ["chat"], env=os.environ | KEYS) as server, server.client() as client:
        words = (word for process in server.descendants() for word in process.cmdline())
        folder = next(x for x in words if x.startswith("--model-repository=")).partition("=")[2]
        shutil.copytree(home / "repository", folder, dirs_exist_ok=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(client.load_model, ["stored", "stored-vllm"]))
        yield server


def repeat(call, server, home):
    """Makes an HTTP call. Returns its status, and the shape of its answer."""
    base = server.gateway if call["port"] == "gateway" else server.url("http")
    method, path = call["route"].split()
    archive = io.BytesIO()
    if method == "PUT":
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.add(home / "adapters" / ADAPTER, ".")
    reply = httpx.request(
        method,
        base + path,
        headers={"authorization": f"Bearer {call['key']}"},
        content=json.dumps(call["body"]) if call["body"] else archive.getvalue(),
        timeout=HANG_SECONDS,
        trust_env=False,
    )
    if reply.headers["content-type"].startswith("text/event-stream"):
        lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
        answer = {"events": [line if line == "[DONE]" else json.loads(line) for line in lines]}
    else:
        answer = reply.json()
    if "control" in (call["body"] or ()):
        answer = json.loads(answer["text_output"])
    return {"status": reply.status_code, "shape": sorted(shape(answer))}


def shape(value, path=""):
    """Each place in a JSON value that is not null, with its type."""
    if isinstance(value, dict):
        return {x for key, item in value.items() for x in shape(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {x for item in value for x in shape(item, f"{path}[]")}
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    return set() if value is None else {f"{path.lstrip('.')}: {kinds[type(value)]}"}


def metrics(url):
    """Each of Loraplex's series, with its type and its labels' names."""
    headers = {"authorization": f"Bearer {KEYS['LORAPLEX_API_KEY']}"}
    page = httpx.get(f"{url}/metrics", headers=headers, timeout=HANG_SECONDS, trust_env=False)
    return {
        f"{family.type} {sample.name} {label}".strip()
        for family in text_string_to_metric_families(page.text)
        for sample in family.samples
        if sample.name.startswith(("loraplex_", "vllm:"))
        for label in sample.labels or [""]
    }


def metrics_urls(server):
    return {"triton": f"http://127.0.0.1:{server.metrics_port}", "gateway": server.gateway}
