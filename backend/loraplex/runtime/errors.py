"""Errors that a user can act on. Each carries the Triton code that it is reported under."""

import errno
import re
from typing import Literal

# Causes that a caller may handle apart from other errors of the same code.
Reason = Literal["queue_full", "context_length", "no_chat_template"]


class LoraplexError(Exception):
    """A fault of the server's own, and the base of all the others."""

    code = "INTERNAL"

    def __init__(self, *args: object, reason: Reason | None = None) -> None:
        super().__init__(*args)
        self.reason = reason

    @property
    def wire_message(self) -> str:
        """Most of Triton's routes lose the code, so the message carries it too, and the reason."""
        message = f"{self.code}: {self}" + (f" (reason: {self.reason})" if self.reason else "")
        return message.encode(errors="backslashreplace").decode()


class InvalidArgumentError(LoraplexError):
    """A bad request, adapter, model or setting."""

    code = "INVALID_ARG"


class NotFoundError(LoraplexError):
    """No adapter or model has that name."""

    code = "NOT_FOUND"


class UnavailableError(LoraplexError):
    """The request was sound, but the queue was full or its time ran out."""

    code = "UNAVAILABLE"


class StoppedError(UnavailableError):
    """The engine can never run another step, as when one of its ranks has died."""


class CancelledError(LoraplexError):
    """The caller left."""

    code = "CANCELLED"


def as_loraplex_error(error: Exception) -> LoraplexError:
    """Any other exception is a fault of the server's own."""
    if isinstance(error, LoraplexError):
        return error
    return LoraplexError(f"{type(error).__name__}: {error}")


def shortage_remedy(error: BaseException) -> str | None:
    """One line, if that error says that the disk or the memory is full."""
    text = " ".join(str(error).split())[:200]
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full ({text}). Free some space, or move TMPDIR and XDG_CACHE_HOME"
    if isinstance(error, MemoryError) or re.search("out of memory|allocate memory", text):
        return (
            f"there is too little memory ({text or 'MemoryError'}). Lower --memory or --instances, "
            "or try --quantize int8"
        )
    return None


def shown(value: object, limit: int = 80) -> str:
    """A caller's value as it appears in a message: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
