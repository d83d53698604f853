"""Matches a request's task with what its model or adapter can do."""

from collections.abc import Mapping
from typing import Any

from loraplex.inputs.request import Request
from loraplex.models.readouts import Readout, Tasks
from loraplex.runtime.errors import InvalidArgumentError, shown

_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "classify": "/classify or /v1/rerank",
    "embed": "/v1/embeddings",
}
_ANY_TASK = ("timeout_s", "cache_salt", "truncate")
_EMBEDDING = ("prompt_name", "dimensions")


def check_task_keys(request: Request, sampling: Mapping[str, Any]) -> None:
    task = request.task
    if not isinstance(task, str) or task not in _ROUTES:
        raise InvalidArgumentError(f"task must be {' or '.join(_ROUTES)}, not {shown(task)}")
    for key in sampling:
        fits = task == "embed" if key in _EMBEDDING else task == "generate" or key in _ANY_TASK
        if not fits:
            raise InvalidArgumentError(f"{key} has no meaning when the task is {task}")
    if task != "generate" and (request.echo or request.chunks is not None):
        raise InvalidArgumentError(f"chunks and echo are not implemented when the task is {task}")
    if request.text_pair is not None and not (
        task == "classify" and isinstance(request.text, str) and isinstance(request.text_pair, str)
    ):
        raise InvalidArgumentError("text_pair is a string that goes with a text to classify")


def readout_for(task: str, tasks: Tasks, adapter: str) -> Readout | None:
    """Raises if the task is not among those."""
    if task not in tasks:
        ways = (f"POST {_ROUTES[own]} at the gateway, or the task {own!r}" for own in tasks)
        raise InvalidArgumentError(
            f"{f'adapter {shown(adapter)}' if adapter else 'the base model'} can "
            f"{' and '.join(tasks)}, but not {task}. Use {'; or '.join(ways)}"
        )
    return tasks[task]
