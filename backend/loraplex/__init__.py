"""Loraplex serves many LoRA adapters from one copy of a base model.

The names below are the whole public API. docs/client.md shows them in use.
"""

from typing import TYPE_CHECKING, Any

from loraplex.runtime.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    UnavailableError,
)
from loraplex.runtime.settings import Settings

if TYPE_CHECKING:
    from loraplex.engine import Chunk, Engine, Output, Request, Update

__all__ = [
    "Chunk",
    "Engine",
    "InvalidArgumentError",
    "LoraplexError",
    "NotFoundError",
    "Output",
    "Request",
    "Settings",
    "UnavailableError",
    "Update",
]


def __getattr__(name: str) -> Any:
    # The engine brings torch, which the command and its supervisor do without.
    if name not in __all__:
        raise AttributeError(f"module 'loraplex' has no attribute {name!r}")
    from loraplex import engine

    return getattr(engine, name)
