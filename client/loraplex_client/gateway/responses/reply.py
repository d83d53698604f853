"""Lays out an answer's events as a response, and as the stream that builds it."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from loraplex_client.gateway.answers.events import Event
from loraplex_client.gateway.calls import version_field
from loraplex_client.gateway.exchange import Exchange, Json
from loraplex_client.gateway.replies import chat_scores

# By an event's kind: its item's type and the prefix of its id, and the name of the text's events.
_KINDS = {
    "thinking": ("reasoning", "rs", "reasoning_text"),
    "text": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


class ResponseWriter:
    """Each method gives the stream's next events. `response` is whole after `end`."""

    def __init__(self, exchange: Exchange, echoed: Json) -> None:
        self._exchange, self._numbers = exchange, count()
        self.response: Json = {
            "id": f"resp_{secrets.token_hex(24)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **echoed,
            "output": [],
        }
        self.has_begun = False
        self._kind, self._id, self._call = "", "", Event("call", "")  # of the open item
        self._texts: list[str] = []
        self._scores: list[Json] = []
        self._unsent_scores: list[Json] = []

    def add(self, events: list[Event]) -> Iterator[Json]:
        if not self.has_begun:
            self.has_begun = True
            self.response |= {"model": self._exchange.model, **version_field(self._exchange.call)}
            yield from (self._snapshot(stage) for stage in ("created", "in_progress"))
        piece, most = self._exchange.last, self._exchange.asked.options["logprobs"]
        if piece.logprobs:
            self._unsent_scores += chat_scores(piece.logprobs[piece.num_thinking_tokens :], most)
        for event in events:
            if event.kind == "call" or event.kind not in (self._kind, "arguments"):
                yield from self._close("completed")
                yield from self._open(event)
            if event.kind != "call":
                self._texts.append(event.text)
                yield self._about_text("delta", delta=event.text, logprobs=self._take_scores())

    def end(self) -> Iterator[Json]:
        exchange, last = self._exchange, self._exchange.last
        status = "incomplete" if last.finish_reason == "length" else "completed"
        if not self._kind:
            yield from self._open(Event("text", ""))
        yield from self._close(status)
        self.response["usage"] = {
            "input_tokens": last.num_input_tokens,
            "input_tokens_details": {
                "cached_tokens": last.num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": exchange.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": exchange.num_thinking_tokens},
            "total_tokens": last.num_input_tokens + exchange.num_output_tokens,
        }
        if status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.response["status"] = status
        yield self._snapshot(status)

    def fail(self, error: Json) -> Iterator[Json]:
        """`error` is OpenAI's, on which its SDK raises."""
        fields = {name: error[name] for name in ("code", "message", "param")}
        yield self._event("error", **fields, error=error)
        cause = {"code": "server_error", "message": error["message"]}
        self.response |= {"status": "failed", "error": cause}
        yield self._snapshot("failed")

    def _open(self, event: Event) -> Iterator[Json]:
        self._kind, self._call, self._texts, self._scores = event.kind, event, [], []
        self._id = f"{_KINDS[event.kind][1]}_{secrets.token_hex(16)}"
        yield self._about_item("added", self._item("in_progress"))
        if self._kind != "call":
            yield self._event("response.content_part.added", **self._place(), part=self._part())

    def _close(self, status: str) -> Iterator[Json]:
        if not self._kind:
            return
        self._take_scores()
        item, text = self._item(status), "".join(self._texts)
        if self._kind == "call":
            yield self._about_text("done", arguments=text, name=item["name"])
        else:
            item["content"] = [self._part()]
            yield self._about_text("done", text=text, logprobs=self._scores)
            yield self._event("response.content_part.done", **self._place(), part=self._part())
        yield self._about_item("done", item)
        self.response["output"] = [*self.response["output"], item]

    def _take_scores(self) -> list[Json]:
        scores, self._unsent_scores = self._unsent_scores, []
        self._scores += scores
        return scores

    def _item(self, status: str) -> Json:
        item: Json = {"id": self._id, "type": _KINDS[self._kind][0], "status": status}
        if self._kind == "call":
            arguments = "".join(self._texts)
            return item | {
                "call_id": self._call.call_id,
                "name": self._call.text,
                "arguments": arguments,
            }
        own: Json = {"role": "assistant"} if self._kind == "text" else {"summary": []}
        return item | own | {"content": []}

    def _part(self) -> Json:
        part = {"type": _KINDS[self._kind][2], "text": "".join(self._texts)}
        more = {"annotations": [], "logprobs": list(self._scores)}
        return part | more if self._kind == "text" else part

    def _place(self) -> Json:
        place = {"item_id": self._id, "output_index": len(self.response["output"])}
        return place if self._kind == "call" else place | {"content_index": 0}

    def _about_text(self, stage: str, **fields: object) -> Json:
        if self._kind != "text":
            fields.pop("logprobs", None)
        return self._event(f"response.{_KINDS[self._kind][2]}.{stage}", **self._place(), **fields)

    def _about_item(self, stage: str, item: Json) -> Json:
        index = len(self.response["output"])
        return self._event(f"response.output_item.{stage}", output_index=index, item=item)

    def _snapshot(self, stage: str) -> Json:
        return self._event(f"response.{stage}", response=dict(self.response))

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}
