"""Talks to a Loraplex server over gRPC or HTTP. The names below are the whole public API."""

from loraplex_client.aio import AsyncClient, AsyncStream
from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    OverloadedError,
    UnavailableError,
    UnreachableError,
)
from loraplex_client.results import Classification, Completion, Prediction
from loraplex_client.sync import Client, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Classification",
    "Client",
    "Completion",
    "InvalidArgumentError",
    "LoraplexError",
    "NotFoundError",
    "OverloadedError",
    "Prediction",
    "Stream",
    "UnavailableError",
    "UnreachableError",
]
