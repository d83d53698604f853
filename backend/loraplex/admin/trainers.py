"""vLLM's routes by which a training loop loads its checkpoints, and those that TRL also calls."""

import asyncio
from functools import partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from loraplex.admin import sources
from loraplex.admin.routes import AdminRoutes, Place
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex_client.gateway.body import Body
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.upstream import Destination
from loraplex_client.gateway.wire import json_response, read_body

# There is no limit on the adapters at once, and a trainer wants a number.
_MAX_RANK, _MAX_LORAS = 8192, 2**20


class TrainerRoutes:
    def __init__(self, admin: AdminRoutes, root: Path) -> None:
        self._admin, self._gateway, self._root = admin, admin.gateway, root

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/load_lora_adapter")(self.load)
        app.post("/v1/unload_lora_adapter")(self.unload)
        app.get("/server_info")(self.server_info)
        app.post("/pause")(self.carry_on)
        app.post("/resume")(self.carry_on)

    async def load(self, request: Request) -> Response:
        """Keeps a copy, so the trainer may overwrite or delete its folder."""

        def read(body: Body) -> tuple[str, str, bool]:
            name, path = (body.take(key, str, required=True) for key in ("lora_name", "lora_path"))
            in_place = bool(body.take("load_inplace", bool))
            body.finish(neutral={"is_3d_lora_weight": (False, True)})  # the keys themselves show it
            return name, path, in_place

        caller = self._gateway.require_admin(request)
        (name, path, in_place), _ = await read_body(request, read)
        place = await self._admin.place(request, name, caller)
        if not in_place and await _is_published(place):
            raise InvalidArgumentError(
                f"{shown(name)} was not loaded by a trainer. To replace it, set load_inplace"
            )

        async def fill(folder: Path) -> None:
            await asyncio.to_thread(
                sources.copy_from, self._root, path, self._admin.max_upload, folder
            )

        check = partial(self._admin.check, place)
        verdict = await place.store.push(place.name, fill, check, is_load=True)
        Call.of(request).facts |= {key: verdict[key] for key in ("version", "digest")}
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    async def unload(self, request: Request) -> Response:
        def read(body: Body) -> str:
            name = body.take("lora_name", str, required=True)
            body.finish(("lora_int_id",))
            return name

        caller = self._gateway.require_admin(request)
        name, _ = await read_body(request, read)
        place = await self._admin.place(request, name, caller)
        if await _is_published(place):
            raise InvalidArgumentError(
                f"{shown(name)} was not loaded by a trainer. Use `loraplex adapters remove`"
            )
        await place.store.remove(place.name)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    async def server_info(self, request: Request) -> Response:
        """The part of vLLM's config that trainers read, for the first model."""
        caller, upstream = self._gateway.require_admin(request), self._gateway.upstream
        model = next(iter(await upstream.models()))
        info = await upstream.ask(Destination(model, None, caller._replace(patterns=None)), "info")
        config = {
            "model_config": {
                "model": info["model"],
                "dtype": f"torch.{info['dtype']}",
                "max_model_len": info["context_length"],
                "logprobs_mode": "raw_logprobs",
            },
            "lora_config": {"max_lora_rank": _MAX_RANK, "max_loras": _MAX_LORAS},
            # Every instance serves a loaded adapter, so to a trainer they are one.
            "parallel_config": {
                "data_parallel_size": 1,
                "tensor_parallel_size": len(info["ranks"]),
            },
            "weight_transfer_config": None,
        }
        return json_response({"vllm_config": config})

    async def carry_on(self, request: Request) -> Response:
        """A request ends on the version that it began with, so a load needs no pause."""
        self._gateway.require_admin(request)
        return json_response({"status": "running"})


async def _is_published(place: Place) -> bool:
    registry = place.store.registry
    found = await asyncio.to_thread(registry.find, place.name)
    history = await asyncio.to_thread(registry.history, place.name)
    return found is not None and not (history.is_loaded and found.version)
