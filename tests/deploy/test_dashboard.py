"""Every query of the dashboard, against what a real server publishes."""

import json
import re

import promql_parser as promql
import pytest

from tests.deploy.traffic import ADAPTERS, DEPLOY, PATIENCE, complete, connect, scrape
from tests.support.server import wait_for

DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())


@pytest.fixture(scope="module")
def samples(server):
    url = f"http://127.0.0.1:{server.metrics_port}"

    def ended():
        found = [x.labels for x in scrape(url) if x.name == "loraplex_requests_total"]
        return {(labels["adapter"], labels["outcome"]) for labels in found}

    with connect(server.gateway) as http:
        for adapter in ADAPTERS:
            complete(http, adapter).raise_for_status()
        assert complete(http, "absent").status_code == 404
        complete(http, "loraplex").raise_for_status()
    wanted = {("(other)", "NOT_FOUND"), *((adapter, "ok") for adapter in [*ADAPTERS, ""])}
    wait_for(lambda: wanted <= ended(), PATIENCE)
    # The gauges of the first round are made last of all.
    wait_for(lambda: "loraplex_lora_requests_info" in {x.name for x in scrape(url)}, PATIENCE)
    return scrape(url)


def faults(query, legend, samples):
    """What the query names and the server lacks."""
    nodes = []
    promql.walk(promql.parse(query.replace("$__rate_interval", "1m")), nodes.append)
    grouped = {
        label
        for node in nodes
        if isinstance(node, promql.AggregateExpr) and node.modifier
        for label in node.modifier.labels
    }
    found = set(re.findall(r"{{(\w+)}}", legend)) - grouped
    selectors = [getattr(node, "vector_selector", node) for node in nodes]
    selectors = [node for node in selectors if isinstance(node, promql.VectorSelector)]
    assert selectors
    for selector in selectors:
        series = [sample.labels for sample in samples if sample.name == selector.name]
        if not series:
            found.add(selector.name)
            continue
        matchers = selector.matchers.matchers
        found |= (grouped | {x.name for x in matchers}).difference(*series)
        for matcher in matchers:
            if matcher.value != "$model" and all(
                labels.get(matcher.name) != matcher.value for labels in series
            ):
                found.add(matcher.value)
    return found


@pytest.mark.parametrize("panel", DASHBOARD["panels"], ids=lambda panel: panel["title"])
def test_a_panel_names_only_what_the_server_publishes(panel, samples):
    assert panel["targets"]
    for target in panel["targets"]:
        assert not faults(target["expr"], target["legendFormat"], samples)


def test_the_model_menu_is_filled(samples):
    [menu] = (x for x in DASHBOARD["templating"]["list"] if x["name"] == "model")
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert {sample.labels[label] for sample in samples if sample.name == name} == {"loraplex"}


@pytest.mark.parametrize(
    ("query", "legend", "fault"),
    [
        ("sum(rate(loraplex_request_total[1m]))", "", "loraplex_request_total"),
        ("sum by (adapter) (loraplex_pool_bytes)", "", "adapter"),
        ('loraplex_pool_bytes{modle=~"$model"}', "", "modle"),
        ('loraplex_requests_total{outcome!="okay"}', "", "okay"),
        ("sum(loraplex_pool_bytes)", "{{use}}", "use"),
    ],
)
def test_a_wrong_name_is_found(samples, query, legend, fault):
    assert faults(query, legend, samples) == {fault}
