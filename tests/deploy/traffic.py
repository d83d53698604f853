"""Calls on a gateway, and reading what they leave in the metrics."""

from pathlib import Path

import httpx

from loraplex_client.gateway.metrics import read_samples

DEPLOY = Path(__file__).parents[2] / "deploy"
ADAPTERS = ["full", "q-v", "team/mlp", "wide"]
PATIENCE = 120


def connect(url):
    # All of it is plain HTTP, and loading certificates would take longer than most calls.
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)


def completion(model, **fields):
    asked = {"prompt": [5, 6, 7], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    return {"model": model, **asked, **fields}


def complete(http, model, **fields):
    return http.post("/v1/completions", json=completion(model, **fields))


def scrape(url, path="/metrics"):
    with connect(url) as http:
        return read_samples(http.get(path).raise_for_status().text)
