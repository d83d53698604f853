"""The loop and the life of a request. api.py has the public class, and loop.py the step."""

from typing import TYPE_CHECKING, Any

from loraplex.engine.outputs import Output, Update
from loraplex.inputs.chunks import Chunk
from loraplex.inputs.request import Request

if TYPE_CHECKING:
    from loraplex.engine.api import Engine

__all__ = ["Chunk", "Engine", "Output", "Request", "Update"]


def __getattr__(name: str) -> Any:
    # It brings torch, which Triton's process does without if its engine runs in another.
    if name != "Engine":
        raise AttributeError(f"module 'loraplex.engine' has no attribute {name!r}")
    from loraplex.engine.api import Engine

    return Engine
