"""One error type for each of the server's codes."""


class LoraplexError(Exception):
    """A fault in the server, and the base of all the others."""

    code = "INTERNAL"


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
    """Triton loses the code on most routes, so Loraplex starts each message with it."""
    code, _, rest = message.partition(": ")
    if code == OverloadedError.code and rest.startswith("the queue is full"):
        return OverloadedError(rest)
    for kind in (InvalidArgumentError, NotFoundError, UnavailableError, LoraplexError):
        if code == kind.code:
            return kind(rest)
    # Triton's own refusals, which never reached the model.
    if "unknown model" in message:
        return NotFoundError(message)
    if "unexpected inference input" in message:
        return InvalidArgumentError(f"{message}. This client needs a model with Loraplex's tensors")
    if "not ready" in message or "exiting" in message:
        return UnavailableError(message)
    return LoraplexError(message)
