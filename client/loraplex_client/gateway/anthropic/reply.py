"""Lays out an answer's events as a message, and as the stream that builds it."""

import contextlib
import hashlib
import json
import secrets
from collections.abc import Iterator

from loraplex_client.gateway.answers.events import Event
from loraplex_client.gateway.calls import version_field
from loraplex_client.gateway.exchange import Exchange, Json
from loraplex_client.gateway.wire import NamedEvents, describe

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicDialect(NamedEvents):
    def error(self, error: Exception) -> tuple[int, Json]:
        status, body = describe(error)
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        return status, {
            "type": "error",
            "error": {"type": kind, "message": body["error"]["message"]},
        }


class MessageWriter:
    """Each method gives the stream's next events. `message` is whole after `end`."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.message: Json = {}
        self._blocks: list[Json] = []  # the last is open
        self._kind, self._texts = "", list[str]()

    def add(self, events: list[Event]) -> Iterator[Json]:
        exchange = self._exchange
        if not self.message:
            self.message = {
                "id": f"msg_{secrets.token_hex(12)}",
                "type": "message",
                "role": "assistant",
                "model": exchange.model,
                **version_field(exchange.call),
                "content": [],
                "stop_reason": None,
                "stop_sequence": None,
                "usage": self._usage(),
            }
            yield {"type": "message_start", "message": dict(self.message)}
        for event in events:
            if event.kind == "call" or event.kind not in (self._kind, "arguments"):
                yield from self._close()
                yield self._open(event)
            if event.kind != "call" and (event.kind != "thinking" or exchange.asked.shows_thinking):
                self._texts.append(event.text)
                kind, field = _DELTAS[event.kind]
                yield self._about_block("delta", delta={"type": kind, field: event.text})

    def end(self) -> Iterator[Json]:
        yield from self._close()
        last, reason = self._exchange.last, "end_turn"
        if last.finish_reason == "length":
            reason = "max_tokens"
        elif self._exchange.ends_in_calls:
            reason = "tool_use"
        elif last.stop_string:
            reason = "stop_sequence"
        ending = {
            "stop_reason": reason,
            "stop_sequence": last.stop_string if reason == "stop_sequence" else None,
        }
        self.message |= {"content": self._blocks, "usage": self._usage(), **ending}
        yield {"type": "message_delta", "delta": ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def _open(self, event: Event) -> Json:
        self._kind, self._texts = event.kind, []
        block: Json = {"type": event.kind, event.kind: ""}
        if event.kind == "call":
            block = {"type": "tool_use", "id": event.call_id, "name": event.text, "input": {}}
        elif event.kind == "thinking":
            block["signature"] = ""
        self._blocks.append(block)
        return self._about_block("start", content_block=dict(block))

    def _close(self) -> Iterator[Json]:
        if not self._kind:
            return
        block, text = self._blocks[-1], "".join(self._texts)
        if self._kind == "call":
            with contextlib.suppress(
                ValueError, RecursionError
            ):  # as when max_tokens cuts it short
                block["input"] = value if isinstance(value := json.loads(text), dict) else {}
        else:
            block[self._kind] = text
        if self._kind == "thinking":
            # Clients expect a signature, and send it back. Nothing checks it.
            block["signature"] = hashlib.sha256(text.encode()).hexdigest()
            yield self._about_block(
                "delta", delta={"type": "signature_delta", "signature": block["signature"]}
            )
        yield self._about_block("stop")

    def _about_block(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _usage(self) -> Json:
        """Here the input's count leaves out what was cached."""
        last = self._exchange.last
        return {
            "input_tokens": last.num_input_tokens - last.num_cached_tokens,
            "cache_read_input_tokens": last.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._exchange.num_output_tokens,
        }
