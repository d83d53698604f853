"""Engines in this process, which stand in for Triton behind a gateway."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import numpy as np

from loraplex.engine import Request, Update
from loraplex.launch.repository import TritonModel
from loraplex.runtime.errors import LoraplexError
from loraplex.serving.contract import OUTPUTS
from loraplex.serving.engine_thread import EngineThread
from loraplex.serving.inputs import Control, read_request
from loraplex.serving.outputs import output_values
from loraplex.serving.placement import Placement
from loraplex_client.errors import error_from_message
from loraplex_client.inputs import Inputs
from loraplex_client.results import Tensors

_ALL = frozenset(tensor.name for tensor in OUTPUTS)


class OwnEngines:
    """A gateway's `Transport`, for requests that are not streamed."""

    def __init__(self, models: Sequence[TritonModel]) -> None:
        self.failure: LoraplexError | None = None
        self._waiting: dict[Request, asyncio.Future[Update]] = {}
        self._engines = {
            model.name: EngineThread(
                Placement(model.name, model.name, False, 1, model.settings, model.device, 1),
                None,
                self._post,
                self._fail,
            )
            for model in models
        }

    async def call(self, inputs: Inputs, model: str) -> AsyncGenerator[Tensors, None]:
        engine = self._engines[model]
        try:
            asked = read_request({name: _as_array(value) for name, value in inputs.items()}, "")
            if isinstance(asked, Control):
                answer = await asyncio.to_thread(engine.control, asked.fields)
                tensors = {"text_output": [json.dumps(answer)]}
            else:
                assert isinstance(asked, Request)
                tensors = output_values((await self._run(engine, asked)).outputs, _ALL)
        except LoraplexError as error:
            raise error_from_message(error.wire_message) from None
        yield tensors

    async def index(self) -> list[dict[str, Any]]:
        return [{"name": name, "state": "READY"} for name in self._engines]

    async def close(self) -> None:
        for engine in self._engines.values():
            engine.close()

    async def _run(self, engine: EngineThread, request: Request) -> Update:
        ended = self._waiting[request] = asyncio.get_running_loop().create_future()
        try:
            if self.failure:
                raise self.failure
            engine.submit(request)
            if (update := await ended).error:
                raise update.error
            return update
        except asyncio.CancelledError:
            engine.abort(request)
            raise
        finally:
            del self._waiting[request]

    def _post(self, updates: list[Update]) -> None:
        def settle(ended: asyncio.Future[Update], update: Update) -> None:
            if not ended.done():
                ended.set_result(update)

        for update in updates:
            if ended := self._waiting.get(update.request):
                ended.get_loop().call_soon_threadsafe(settle, ended, update)

    def _fail(self, failure: LoraplexError) -> None:
        self.failure = failure
        self._post([Update(request, (), True, failure) for request in list(self._waiting)])


def _as_array(value: Any) -> np.ndarray:
    items = value if isinstance(value, list) else [value]
    if isinstance(items[0], str | bytes):
        return np.array([[x.encode() if isinstance(x, str) else x for x in items]], object)
    return np.array([items])
