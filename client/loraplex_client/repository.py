"""Reads what Triton says of its models, and of loading them."""

from collections.abc import Iterable, Mapping
from typing import Any

from loraplex_client.errors import InvalidArgumentError, LoraplexError, NotFoundError

# What a listing takes from a loaded model's `info`. The rest is one instance's state.
_FACTS = ("model", "family", "context_length", "vocab_size", "has_chat_template", "takes_images")


def read_index(index: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """One entry for each name. Triton has one for each version, with no state before a load."""
    entries: dict[str, dict[str, Any]] = {}
    for model in sorted(index, key=lambda model: (model["name"], model.get("state") == "READY")):
        state = str(model.get("state") or "unavailable").lower()
        reason = _first_line(model.get("reason") or "")
        entries[model["name"]] = {"name": model["name"], "state": state, "reason": reason}
    return list(entries.values())


def require_listed(name: str, index: Iterable[Mapping[str, Any]]) -> None:
    """Triton reports that it has unloaded a model that it never had."""
    if all(model["name"] != name for model in index):
        raise NotFoundError(f"the server has no model {name!r}")


def facts(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: info[key] for key in _FACTS}


def control_error(message: str) -> LoraplexError:
    if "load / unload is not allowed" in message:
        return InvalidArgumentError("model control is off: start the server with --model-control")
    if "failed to poll" in message:
        return NotFoundError(f"the repository has no such model, or its config is bad: {message}")
    return LoraplexError(_first_line(message))


def _first_line(message: str) -> str:
    """A failed load's message goes on with a traceback."""
    return message.strip().partition("\n")[0]
