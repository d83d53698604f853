"""Tells the instances that Triton has replaced or unloaded to exit once they are idle.

Triton ends them itself, unless it has leaked one of their requests. Then it never does.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence

import httpx

from loraplex.runtime.status import InstanceStatus, Order, StatusDirectory
from loraplex_client import Client, LoraplexError

_ASK_SECONDS = 5


def retire_unused(statuses: StatusDirectory, http: httpx.Client, url: str) -> None:
    """Asks the Triton at `url` once. Call it again and again."""
    # First, so that a model that loads after the answer keeps its instances.
    serving = [status for status in statuses.statuses() if status.order == Order.SERVE]
    with contextlib.suppress(httpx.HTTPError):
        index = http.post(f"{url}/v2/repository/index").raise_for_status().json()
        going = {entry["name"] for entry in index if entry.get("state") == "UNLOADING"}
        _retire(status for status in serving if status.model in going)
    retire_replaced(serving, lambda model: _answering_pid(url, model))


def retire_replaced(
    statuses: Sequence[InstanceStatus], answering_pid: Callable[[str], int | None]
) -> None:
    """The index shows no reload. But once a newer instance answers, the older ones are replaced."""
    for model in {status.model for status in statuses}:
        own = [status for status in statuses if status.model == model and status.has_loaded]
        if len({status.generation for status in own}) > 1:
            pid = answering_pid(model)
            if current := next((status for status in own if status.pid == pid), None):
                older = (status for status in own if status.started < current.started)
                _retire(status for status in older if status.generation != current.generation)


def _answering_pid(url: str, model: str) -> int | None:
    with contextlib.suppress(LoraplexError), Client(url, model, _ASK_SECONDS) as client:
        return client.info()["pid"]
    return None


def _retire(statuses: Iterable[InstanceStatus]) -> None:
    for status in statuses:
        if status.order == Order.SERVE:
            status.order = Order.RETIRE
