"""Publishes an engine's state on Triton's Prometheus port, from a thread of its own.

An update is a round trip to the server, so values are sent a few times a second, if they changed.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import triton_python_backend_utils as pb_utils

from loraplex.engine.stats import Ended, Stepped
from loraplex.runtime.errors import UnavailableError
from loraplex.serving.engine_thread import RunningEngine
from loraplex.serving.metric_families import FAMILIES, PREFIX

log = logging.getLogger(__name__)

_SECONDS = 0.2
# A series cannot be removed, so only the first adapters get their own.
_MAX_ADAPTERS, _OTHER, _MIX = 256, "(other)", "(mix)"
_MAX_LISTED, _MAX_LABEL = 256, 200

_Key = tuple[str, tuple[tuple[str, str], ...]]  # a family, and its own labels


class Metrics:
    def __init__(self, engine: RunningEngine, model: str) -> None:
        self._engine = engine
        # Triton crashes if a reloaded model's series have the same labels as the old copy's.
        self._labels = {"model": model, "process": str(os.getpid())}
        self._families: dict[str, Any] = {}
        self._series: dict[_Key, Any] = {}
        self._sent: dict[_Key, float] = {}
        self._adapters: set[str] = set()
        self._listed: tuple[dict[str, str], Any, Any] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="loraplex-metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Series that were left to the interpreter's exit would crash it."""
        self._stopping.set()
        self._thread.join(5)

    def _run(self) -> None:
        try:
            for name, family in FAMILIES.items():
                if not family.labels:
                    self._get(_key(name))
            self._publish()
            while not self._stopping.wait(_SECONDS):
                self._publish()
        except pb_utils.TritonModelException as error:  # as with --allow-metrics=false
            log.warning("there will be no metrics: %s", error)
        finally:
            self._series.clear()
            self._families.clear()
            self._listed = None

    def _publish(self) -> None:
        try:
            info, running, waiting, events, pool_usage = self._engine.report()
        except UnavailableError:  # it is restarting
            return
        totals = Counter[_Key]()
        for event in events:
            if isinstance(event, Stepped):
                self._observe(step_seconds=event.seconds, step_adapters=event.num_adapters)
            else:
                self._count(event, totals)
        for key, count in totals.items():
            self._get(key).increment(count)

        pages = {use: info[f"{use}_pages"] for use in ("kv", "cached", "adapter")}
        pages["free"] = info["pages"] - sum(pages.values())
        values = {
            _key("requests_running"): len(running),
            _key("requests_waiting"): len(waiting),
            _key("kv_cache_usage"): pool_usage,
            _key("adapters_resident"): info["resident_adapters"],
            _key("host_cache_bytes"): info["host_cache_bytes"],
            _key("preemptions_total"): info["preemptions"],
            _key("adapter_loads_total"): info["adapter_loads"],
            _key("adapter_evictions_total", tier="pool"): info["pool_evictions"],
            _key("adapter_evictions_total", tier="host"): info["host_evictions"],
            **{_key("pool_bytes", use=use): n * info["page_bytes"] for use, n in pages.items()},
        }
        for key, value in values.items():
            series, before = self._get(key), self._sent.get(key, 0)
            if value != before and FAMILIES[key[0]].kind == "COUNTER":
                # A restarted engine counts from 0.
                series.increment(value - before if value > before else value)
            elif value != before:
                series.set(value)
            self._sent[key] = value

        # There is no fixed limit, so the router is told how many of the usual size would fit.
        each = info["adapter_pages"] // max(1, info["resident_adapters"])
        self._list_adapters(
            max_lora=str(info["pages"] // max(1, each)),
            running_lora_adapters=_joined(running),
            waiting_lora_adapters=_joined(waiting),
        )

    def _count(self, event: Ended, totals: Counter[_Key]) -> None:
        adapter = self._label_for(event.adapters)
        totals[_key("requests_total", adapter=adapter, outcome=event.outcome)] += 1
        totals[_key("prompt_tokens_total", adapter=adapter)] += event.prompt_tokens
        totals[_key("output_tokens_total", adapter=adapter)] += event.output_tokens
        totals[_key("prefix_hit_tokens_total")] += event.cached_tokens
        self._observe(
            first_token_seconds=event.first_token,
            between_tokens_seconds=event.between_tokens,
            request_seconds=event.total if event.outcome == "ok" else None,
        )

    def _label_for(self, names: tuple[str, ...] | None) -> str:
        """A name that no adapter has is never a label, so callers cannot use the places up."""
        if names is None or len(names) > 1:
            return _OTHER if names is None else _MIX
        name = _printable("".join(names))
        if name and len(self._adapters) < _MAX_ADAPTERS:
            self._adapters.add(name)
        return name if not name or name in self._adapters else _OTHER

    def _observe(self, **values: float | None) -> None:
        for name, value in values.items():
            if value is not None:
                self._get(_key(name)).observe(value)

    def _list_adapters(self, **labels: str) -> None:
        """The family is made anew for each change, since only that removes the old series."""
        if self._listed is None or self._listed[0] != labels:
            family = _make_family("lora_requests_info")
            series = family.Metric(labels=self._labels | labels)
            series.set(time.time())
            self._listed = labels, family, series

    def _get(self, key: _Key) -> Any:
        if key not in self._series:
            name, labels = key
            if name not in self._families:
                self._families[name] = _make_family(name)
            buckets = {"buckets": FAMILIES[name].buckets} if FAMILIES[name].buckets else {}
            family = self._families[name]
            self._series[key] = family.Metric(labels=self._labels | dict(labels), **buckets)
        return self._series[key]


def _key(name: str, **labels: str) -> _Key:
    return name, tuple(labels.items())


def _make_family(name: str) -> Any:
    kind = getattr(pb_utils.MetricFamily, FAMILIES[name].kind)
    return pb_utils.MetricFamily(name=PREFIX + name, description=FAMILIES[name].meaning, kind=kind)


def _joined(requests: Iterable[tuple[str, ...]]) -> str:
    names = {_printable(name) for names in requests for name in names if "," not in name}
    return ",".join(sorted(names)[:_MAX_LISTED])


def _printable(name: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in name[:_MAX_LABEL])
