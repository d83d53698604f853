"""The Triton server behind the gateway, and what a request's `model` means there."""

import asyncio
import contextlib
import glob
import json
import time
from collections.abc import AsyncGenerator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from loraplex_client import inputs, repository
from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    UnavailableError,
)
from loraplex_client.gateway.access import Caller
from loraplex_client.grpc_transport import AsyncGrpcTransport
from loraplex_client.results import Tensors, only_response

_FRESH_SECONDS, _ASK_SECONDS = 1.0, 5.0


class Target(NamedTuple):
    model: str  # in Triton
    adapter: str | None
    caller: Caller

    @property
    def patterns(self) -> list[str] | None:
        return self.caller.patterns_on(self.model)


class Upstream:
    def __init__(self, url: str) -> None:
        self._transport = AsyncGrpcTransport(inputs.split_url(url)[1], "", None)
        self._facts: dict[str, dict[str, Any]] = {}  # kept, so that a name's meaning stays
        self._ready: set[str] = set()
        self._asked = -_FRESH_SECONDS
        self._refreshing: asyncio.Task[None] | None = None

    async def models(self, *, fresh: bool = False) -> dict[str, dict[str, Any]]:
        """The Loraplex models that are ready, with their facts."""
        if fresh or not self._ready or time.monotonic() - self._asked > _FRESH_SECONDS:
            # Callers share one question, so that they do not time out one after another.
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = asyncio.create_task(
                    asyncio.wait_for(self._refresh(), _ASK_SECONDS)
                )
            try:
                await asyncio.shield(self._refreshing)
            except TimeoutError:
                raise UnavailableError("the server does not answer") from None
        if not self._ready:
            raise UnavailableError("the server has no Loraplex model ready")
        return {name: self._facts[name] for name in sorted(self._ready)}

    def public_name(self, model: str, adapter: str) -> str:
        return adapter if len(self._facts) == 1 else f"{model}/{adapter}"

    async def find(self, name: str | None, caller: Caller) -> Target:
        """With several models an adapter is MODEL/NAME, or just NAME if only one model has it."""
        models = await self.models()
        if target := self.split(name, caller):
            if name and target.adapter is None and len(self._facts) == 1:
                await self._refuse_clash(target, name)
            return target
        if name is None:
            raise InvalidArgumentError(f"model is required: one of {', '.join(models)}")
        found, refusal = [], None
        for target in (Target(model, name, caller) for model in models):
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

    def split(self, name: str | None, caller: Caller) -> Target | None:
        """None if only the adapters themselves could tell which model is meant."""
        by_source = [model for model, facts in self._facts.items() if facts["model"] == name]
        if name in self._facts or len(by_source) == 1:
            return Target(name if name in self._facts else by_source[0], None, caller)
        if len(self._facts) == 1:
            return Target(next(iter(self._facts)), name, caller)
        model, _, adapter = (name or "").partition("/")
        if model in self._facts and adapter:
            return Target(model, adapter.replace(f"+{model}/", "+"), caller)
        return None

    async def ask(self, target: Target, op: str, **arguments: Any) -> dict[str, Any]:
        """A control about that adapter, as its caller sees it."""
        naming = {"adapter_id": target.adapter, "adapter_patterns": target.patterns}
        return await self._control(target.model, op, **naming, **arguments)

    def generate(
        self, target: Target, prompt: Any, stream: bool, options: dict[str, Any]
    ) -> AsyncGenerator[Tensors, None]:
        own = {
            "cache_salt": target.caller.salt(options.get("cache_salt")),
            "adapter_patterns": target.patterns,
        }
        request = inputs.generation_inputs(prompt, target.adapter, stream, **options | own)
        return self._transport.call(request, target.model)

    async def close(self) -> None:
        await self._transport.close()

    async def _refuse_clash(self, target: Target, name: str) -> None:
        if target.patterns is None or any(fnmatchcase(name, x) for x in target.patterns):
            listing = await self._control(
                target.model, "adapters", adapter_patterns=[glob.escape(name)]
            )
            if any(entry.get("tier") != "base" for entry in listing["adapters"]):
                raise InvalidArgumentError(
                    f"{name!r} names both the base model and an adapter: rename one of them"
                )

    async def _control(self, model: str, op: str, **arguments: Any) -> dict[str, Any]:
        call = self._transport.call(inputs.control_inputs(op, **arguments), model)
        return json.loads(only_response([tensors async for tensors in call])["text_output"][0])

    async def _refresh(self) -> None:
        index = repository.read_index(await self._transport.index())
        ready = {model["name"] for model in index if model["state"] == "ready"}
        for name in ready - self._ready:
            with contextlib.suppress(LoraplexError):  # it may be another back end's
                self._facts[name] = repository.facts(await self._control(name, "info"))
        self._ready, self._asked = ready & self._facts.keys(), time.monotonic()
