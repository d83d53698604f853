"""Turns whatever transformers or a model's own code raises into a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loraplex.runtime.errors import InvalidArgumentError, LoraplexError


@contextmanager
def refusing(context: str) -> Iterator[None]:
    try:
        yield
    except (LoraplexError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InvalidArgumentError(f"{context}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
