"""One error type for each of the server's codes."""

import re

# Triton loses the code on most routes, so Loraplex puts it in the message: "CODE: text", and for
# some errors " (reason: name)" after that.
_WIRE_FORMAT = re.compile(r"([A-Z_]+): (.*?)(?: \(reason: ([a-z_]+)\))?", re.DOTALL)


class LoraplexError(Exception):
    """A fault in the server, and the base of all the others."""

    code = "INTERNAL"
    # The cause, for the few that have a name: "queue_full", "context_length", "no_chat_template".
    reason: str | None = None


class InvalidArgumentError(LoraplexError):
    """The request or its adapter is bad. Trying again will not help."""

    code = "INVALID_ARG"


class NotFoundError(LoraplexError):
    """The server has no such adapter or model."""

    code = "NOT_FOUND"


class UnavailableError(LoraplexError):
    """The server is full or stopping, or the request ran out of time. Trying again may help."""

    code = "UNAVAILABLE"


class OverloadedError(UnavailableError):
    """The queue is full."""


class UnreachableError(UnavailableError):
    """No server answered, or the connection broke."""


def error_from_message(message: str) -> LoraplexError:
    """Rebuilds the error that the server sent."""
    match = _WIRE_FORMAT.fullmatch(message)
    for kind in (InvalidArgumentError, NotFoundError, UnavailableError, LoraplexError):
        if match and match[1] == kind.code:
            error = (OverloadedError if match[3] == "queue_full" else kind)(match[2])
            error.reason = match[3]
            return error
    return _from_triton(message)


def _from_triton(message: str) -> LoraplexError:
    """For a request that never reached the model. Triton gives these no code on a stream, and the
    same status for all of them over HTTP, so only its words tell them apart."""
    if "unknown model" in message:
        return NotFoundError(message)
    if "unexpected inference input" in message:
        return InvalidArgumentError(f"{message}. This client needs a model with Loraplex's tensors")
    if "not ready" in message or "exiting" in message:
        return UnavailableError(message)
    return LoraplexError(message)
