"""The Triton server behind the gateway, and what a request's `model` means there."""

import asyncio
import contextlib
import glob
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Protocol

from fastapi import HTTPException

from loraplex_client import inputs, repository
from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    UnavailableError,
)
from loraplex_client.gateway import offload
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.tenants import Caller, digest
from loraplex_client.grpc_transport import AsyncGrpcTransport
from loraplex_client.results import Tensors, only_response

_FRESH_SECONDS, _ASK_SECONDS = 1.0, 5.0
# How long callers wait for a known model's facts before they go on with the old ones: those who
# report the facts, and the others, whom a busy engine must not delay twice.
_FACTS_SECONDS, _GLANCE_SECONDS = 4.0, 0.05
# Slow controls of one kind that may be in the server at a time. It has few threads for controls.
_SLOW_CONTROLS, _SHORT_TEXT_BYTES = 2, 16 * 2**10
_MAX_NAME = 4096


class Transport(Protocol):
    """To Triton, or to engines in this process."""

    def call(self, inputs: inputs.Inputs, model: str) -> AsyncGenerator[Tensors, None]: ...

    async def index(self) -> list[dict[str, Any]]: ...

    async def close(self) -> None: ...


class Destination(NamedTuple):
    model: str  # in Triton
    adapter: str | None
    caller: Caller
    user: str | None = None  # which chooses a side of an alias's split

    @property
    def patterns(self) -> list[str] | None:
        return self.caller.patterns_on(self.model)


def _as(target: Destination, options: dict[str, Any]) -> dict[str, Any]:
    """With what confines the request to its caller's adapters, cached prefixes and share."""
    own = {
        "cache_salt": target.caller.salt(options.get("cache_salt")),
        "adapter_patterns": target.patterns,
        "user": target.user,
    }
    if target.caller.is_tenant:
        own |= {"tenant": target.caller.name, "tenant_weight": target.caller.weight}
    return {key: value for key, value in (options | own).items() if value is not None}


class _Question:
    """Callers share one question, so that they do not time out one after another."""

    def __init__(self, ask: Callable[[], Awaitable[None]]) -> None:
        self._ask, self._answered = ask, -_FRESH_SECONDS
        self._task: asyncio.Task[None] | None = None
        self._asked = 0.0

    async def refresh(self, *, now: bool, patience: float | None = None) -> None:
        """With `patience`, it returns that long after the question was asked, answered or not."""
        if now or time.monotonic() - self._answered > _FRESH_SECONDS:
            if self._task is None or self._task.done():
                self._task, self._asked = asyncio.create_task(self._run()), time.monotonic()
            if patience is None:
                await asyncio.shield(self._task)
            elif (left := self._asked + patience - time.monotonic()) > 0:
                await asyncio.wait([self._task], timeout=left)

    async def _run(self) -> None:
        try:
            await asyncio.wait_for(self._ask(), _ASK_SECONDS)
        except TimeoutError:
            raise UnavailableError("the server does not answer") from None
        self._answered = time.monotonic()


class Upstream:
    def __init__(self, url: str, transport: Transport | None = None) -> None:
        self._transport: Transport = transport or AsyncGrpcTransport(
            inputs.split_url(url)[1], "", None
        )
        self._facts: dict[str, dict[str, Any]] = {}  # kept, so that a name's meaning stays
        self._ready: set[str] = set()
        self._which_are_ready = _Question(self._read_index)
        self._what_they_are = _Question(self._reread_facts)
        self._conversions = asyncio.Semaphore(_SLOW_CONTROLS)
        self._listings = asyncio.Semaphore(_SLOW_CONTROLS)

    async def require_ready(self, *, fresh: bool = False) -> None:
        await self._which_are_ready.refresh(now=fresh or not self._ready)
        if not self._ready:
            raise UnavailableError("the server has no Loraplex model ready")

    async def models(self, *, fresh: bool = False) -> dict[str, dict[str, Any]]:
        """The Loraplex models that are ready, with their facts. Both may be a second old."""
        await self.require_ready(fresh=fresh)
        ready = sorted(self._ready)
        await self._what_they_are.refresh(now=fresh, patience=None if fresh else _GLANCE_SECONDS)
        return {name: self._facts[name] for name in ready}

    async def facts(self, model: str) -> dict[str, Any]:
        """Asks the model for its facts, such as its context. If that fails, gives the last ones."""
        await self._read_facts(model)
        return self._facts[model]

    def public_name(self, model: str, adapter: str) -> str:
        return adapter if len(self._facts) == 1 else f"{model}/{adapter}"

    async def aim(self, name: str | None, call: Call, user: str | None = None) -> Destination:
        """Where a request for an answer goes. That name is the one that the call is billed to."""
        target = await self.find(name, call.caller)
        public = self.public_name(target.model, target.adapter) if target.adapter else target.model
        call.facts["model"] = public[:_MAX_NAME].encode(errors="replace").decode()
        if not call.caller.may_use_base and not target.adapter:
            raise HTTPException(403, "this tenant may not use the base model. Name an adapter")
        return target._replace(user=user and digest(user))

    async def find(self, name: str | None, caller: Caller) -> Destination:
        """With several models an adapter is MODEL/NAME, or just NAME if only one model has it."""
        models = await self.models()
        if target := self.split(name, caller):
            if name and target.adapter is None and len(self._facts) == 1:
                await self._refuse_clash(target, name)
            return target
        if name is None:
            raise InvalidArgumentError(f"model is required: one of {', '.join(models)}")
        found, refusal = [], None
        for target in (Destination(model, name, caller) for model in models):
            try:
                await self.ask(target, "adapters")
                found.append(target)
            except (NotFoundError, InvalidArgumentError) as error:
                refusal = error
        if len(found) > 1:
            choices = " or ".join(f"{target.model}/{name}" for target in found)
            raise InvalidArgumentError(f"several models have that adapter: ask for {choices}")
        if refusal and not found:
            raise refusal
        return found[0]

    def split(self, name: str | None, caller: Caller) -> Destination | None:
        """None if only the adapters themselves could tell which model is meant."""
        by_source = [model for model, facts in self._facts.items() if facts["model"] == name]
        if name in self._facts or len(by_source) == 1:
            return Destination(name if name in self._facts else by_source[0], None, caller)
        if len(self._facts) == 1:
            return Destination(next(iter(self._facts)), name, caller)
        model, _, adapter = (name or "").partition("/")
        if model in self._facts and adapter:
            return Destination(model, adapter.replace(f"+{model}/", "+"), caller)
        return None

    async def ask(
        self, target: Destination, op: str, num_bytes: int = 0, /, **arguments: Any
    ) -> dict[str, Any]:
        """A control about that adapter, as its caller sees it. `num_bytes` is of the arguments."""
        naming = {"adapter_id": target.adapter, "adapter_patterns": target.patterns}
        return await self._control(target.model, op, num_bytes, **naming, **arguments)

    async def convert(
        self, target: Destination, op: str, num_bytes: int, /, **arguments: Any
    ) -> dict[str, Any]:
        """Tokenizes or detokenizes. Long inputs take turns, and short ones go past them."""
        async with self._conversions if num_bytes > _SHORT_TEXT_BYTES else contextlib.nullcontext():
            tenant = target.caller.name if target.caller.is_tenant and op == "tokenize" else None
            return await self.ask(
                target, op, num_bytes, user=target.user, tenant=tenant, **arguments
            )

    async def search(self, model: str, caller: Caller, text: str, limit: int | None) -> Any:
        async with self._listings:
            return await self.ask(
                Destination(model, None, caller), "search", text=text, limit=limit
            )

    async def adapters(self, model: str, caller: Caller) -> list[dict[str, Any]]:
        async with self._listings:
            return (await self.ask(Destination(model, None, caller), "adapters"))["adapters"]

    def generate(
        self, target: Destination, prompt: Any, stream: bool, options: dict[str, Any]
    ) -> AsyncGenerator[Tensors, None]:
        request = inputs.generation_inputs(prompt, target.adapter, stream, **_as(target, options))
        return self._transport.call(request, target.model)

    def read(
        self, target: Destination, task: str, prompt: Any, options: dict[str, Any]
    ) -> AsyncGenerator[Tensors, None]:
        request = inputs.reading_inputs(task, prompt, target.adapter, **_as(target, options))
        return self._transport.call(request, target.model)

    async def close(self) -> None:
        await self._transport.close()

    async def _refuse_clash(self, target: Destination, name: str) -> None:
        if target.patterns is None or any(fnmatchcase(name, x) for x in target.patterns):
            listing = await self._control(
                target.model, "adapters", adapter_patterns=[glob.escape(name)]
            )
            if any(entry.get("tier") != "base" for entry in listing["adapters"]):
                raise InvalidArgumentError(
                    f"{name!r} names both the base model and an adapter: rename one of them"
                )

    async def _control(
        self, model: str, op: str, num_bytes: int = 0, /, **arguments: Any
    ) -> dict[str, Any]:
        request = await offload.run(num_bytes, lambda: inputs.control_inputs(op, **arguments))
        responses = [tensors async for tensors in self._transport.call(request, model)]
        text = only_response(responses)["text_output"][0]
        return await offload.run(len(text), offload.parse_reply, text)

    async def _read_index(self) -> None:
        index = repository.read_index(await self._transport.index())
        ready = {model["name"] for model in index if model["state"] == "ready"}
        await asyncio.gather(*map(self._read_facts, ready - self._ready))
        self._ready = ready & self._facts.keys()

    async def _reread_facts(self) -> None:
        """A model stays ready while it is reloaded, so the index does not show that it changed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FACTS_SECONDS):
                await asyncio.gather(*map(self._read_facts, self._ready))

    async def _read_facts(self, model: str) -> None:
        with contextlib.suppress(LoraplexError):  # it may be another back end's, or stopping
            info = await self._control(model, "info")
            self._facts[model] = repository.facts(info) | {"tasks": info.get("tasks", ["generate"])}
