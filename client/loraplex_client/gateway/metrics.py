"""Triton's metrics as the gateway passes them on, with totals for an inference router."""

import re
import time
from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

_OURS = re.compile(r"(# \w+ )?loraplex_")
_LISTS = ("running_lora_adapters", "waiting_lora_adapters")


def read_samples(text: str) -> list[Sample]:
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class _Page:
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def relay(text: str, *, with_names: bool) -> bytes:
    """Without names, no series says which adapters there are."""
    lines: dict[bool, list[str]] = {True: [], False: []}
    for line in filter(None, text.split("\n")):
        lines[bool(_OURS.match(line))].append(f"{line}\n")
    # Triton's own go on as they are, since writing them again would rename its counters.
    theirs, families = (
        "".join(lines[False]),
        list(text_string_to_metric_families("".join(lines[True]))),
    )
    for family in families if not with_names else ():
        family.samples = _nameless(family.samples)
    totals = _totals([sample for family in families for sample in family.samples])
    return theirs.encode() + generate_latest(_Page([*families, *totals]))


def _nameless(samples: Sequence[Sample]) -> list[Sample]:
    """Summed over the adapters."""
    sums: dict[object, Sample] = {}
    for sample in (x for x in samples if x.labels.keys().isdisjoint(_LISTS)):
        labels = {name: value for name, value in sample.labels.items() if name != "adapter"}
        before = sums.get(key := (sample.name, *labels.items()))
        sums[key] = sample._replace(
            labels=labels, value=sample.value + (before.value if before else 0)
        )
    return list(sums.values())


def _totals(samples: Sequence[Sample]) -> Iterator[Metric]:
    """One series each, under the names that llm-d's router reads by default, which are vLLM's."""

    def named(name: str) -> list[Sample]:
        return [sample for sample in samples if sample.name == f"loraplex_{name}"]

    for state in ("waiting", "running"):
        total = sum(sample.value for sample in named(f"requests_{state}"))
        yield GaugeMetricFamily(f"vllm:num_requests_{state}", f"Requests {state}, in all", total)
    usages = [sample.value for sample in named("kv_cache_usage")] or [0]
    yield GaugeMetricFamily(
        "vllm:kv_cache_usage_perc", "The mean, 0 to 1", sum(usages) / len(usages)
    )
    if infos := [sample.labels for sample in named("lora_requests_info")]:
        # A router looks for what callers put in `model`.
        form = "{}/{}" if len({x["model"] for x in infos}) > 1 else "{1}"
        lists = (
            sorted(
                {form.format(x["model"], name) for x in infos for name in x[key].split(",") if name}
            )
            for key in _LISTS
        )
        family = GaugeMetricFamily(
            "vllm:lora_requests_info", "In all", labels=["max_lora", *_LISTS]
        )
        family.add_metric(
            [str(max(int(x["max_lora"]) for x in infos)), *map(",".join, lists)], time.time()
        )
        yield family
