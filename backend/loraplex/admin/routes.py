"""The routes for pushes, versions and aliases."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from fastapi import FastAPI, HTTPException, Request, Response

from loraplex.admin import sources
from loraplex.admin.store import Json, Store
from loraplex.registry.names import MAX_TERMS, is_visible
from loraplex.registry.records import Version
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex_client.errors import NotFoundError
from loraplex_client.gateway.body import Body, FieldError
from loraplex_client.gateway.calls import Call
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.tenants import Caller
from loraplex_client.gateway.upstream import Destination
from loraplex_client.gateway.wire import bounded, json_response, read_body


class Place(NamedTuple):
    target: Destination
    name: str  # without its model
    store: Store


class AdminRoutes:
    def __init__(self, gateway: Gateway, stores: Mapping[str, Store], max_upload: int) -> None:
        self.gateway, self.max_upload, self._stores = gateway, max_upload, stores

    def add_to(self, app: FastAPI) -> None:
        app.put("/admin/adapters/{name:path}")(self.push)
        app.delete("/admin/adapters/{name:path}")(self.remove)
        app.get("/admin/adapters/{name:path}/versions")(self.versions)
        app.post("/admin/adapters/{name:path}/rollback")(self.roll_back)
        app.put("/admin/aliases/{name:path}")(self.set_alias)
        app.delete("/admin/aliases/{name:path}")(self.remove_alias)

    async def push(self, request: Request, name: str) -> Response:
        place = await self._own_place(request, name)
        fill = partial(sources.receive, bounded(request, self.max_upload))
        verdict = await place.store.push(place.name, fill, partial(self.check, place))
        return _done(request, verdict | {"name": name})

    async def remove(self, request: Request, name: str) -> Response:
        place = await self._own_place(request, name)
        await place.store.remove(place.name)
        return _done(request, {"name": name, "deleted": True})

    async def versions(self, request: Request, name: str) -> Response:
        place = await self._own_place(request, name)
        history = await place.store.history(place.name)
        data = [
            _card(each) | {"current": each.version == history.current} for each in history.versions
        ]
        return json_response({"object": "list", "data": data})

    async def roll_back(self, request: Request, name: str) -> Response:
        def read(body: Body) -> int | None:
            number = body.take("version", int)
            body.finish()
            return number

        place = await self._own_place(request, name)
        number, _ = await read_body(request, read, may_be_empty=True)
        version = await place.store.roll_back(place.name, number, partial(self.check, place))
        return _done(request, {"name": name, **_card(version), "current": True})

    async def set_alias(self, request: Request, name: str) -> Response:
        place = await self._own_place(request, name)
        given, _ = await read_body(request, _read_targets)
        targets: dict[str, float] = {}
        for target, weight in given.items():
            own = await self._check_target(place, target)
            targets[own] = targets.get(own, 0) + weight
        await self._refuse_fixed_name(place)
        await place.store.set_alias(place.name, targets)
        return _done(request, {"name": name, "targets": given})

    async def remove_alias(self, request: Request, name: str) -> Response:
        place = await self._own_place(request, name)
        await place.store.set_alias(place.name, None)
        return _done(request, {"name": name, "deleted": True})

    async def check(self, place: Place, upload: str) -> Json:
        target = place.target._replace(caller=Caller())
        return await self.gateway.upstream.ask(target, "check", upload=upload)

    async def place(self, request: Request, name: str, caller: Caller) -> Place:
        Call.of(request).facts["name"] = name[:1000]
        await self.gateway.upstream.models()
        target = self.gateway.upstream.split(name, caller)
        if target is None or not target.adapter:
            raise InvalidArgumentError(
                f"{shown(name)} is no name for an adapter. With several models, give MODEL/NAME"
            )
        if target.model not in self._stores:
            raise InvalidArgumentError(f"the model {target.model} has no folder: set --adapters")
        return Place(target, target.adapter, self._stores[target.model])

    async def _own_place(self, request: Request, name: str) -> Place:
        """For the admin, or a tenant that may push under that name."""
        caller = self.gateway.identify(request)
        if not (caller.is_admin or caller.pushes):
            raise HTTPException(403, "this route needs the admin key, or a tenant's that may push")
        place = await self.place(request, name, caller)
        if not is_visible(place.name, patterns := caller.pushes_on(place.target.model)):
            raise HTTPException(
                403, f"this tenant may change only {', '.join(patterns or ['none'])}"
            )
        return place

    async def _check_target(self, place: Place, name: str) -> str:
        """As its setter would call it. Returns it without its model, so empty for the base."""
        upstream, (model, _, caller, _) = self.gateway.upstream, place.target
        target = upstream.split(name, caller) or Destination(model, name, caller)
        if target.model != model:
            raise InvalidArgumentError(f"{shown(name)} is not on the alias's model, {model}")
        if not target.adapter and not caller.may_use_base:
            raise HTTPException(403, "this tenant may not use the base model")
        if target.adapter:
            for entry in (await upstream.ask(target, "adapters"))["adapters"]:
                if "error" in entry:
                    raise InvalidArgumentError(
                        f"{shown(entry['name'])} is refused: {entry['error']}"
                    )
        return target.adapter or ""

    async def _refuse_fixed_name(self, place: Place) -> None:
        """The engine refuses a name that a flag gives, before it looks for an upload."""
        try:
            await self.check(place, "")
        except NotFoundError:
            return


def _read_targets(body: Body) -> dict[str, float]:
    targets = body.take("targets", dict, required=True)
    body.finish()
    weights = targets.values()
    are_numbers = all(type(x) in (int, float) and 0 <= x <= 1e9 for x in weights)
    if not (are_numbers and len(targets) <= MAX_TERMS and math.fsum(weights) > 0):
        raise FieldError(
            "targets",
            f"must give 1 to {MAX_TERMS} names weights from 0 to 1e9, one of them above 0",
        )
    return targets


def _card(version: Version) -> Json:
    return {"version": version.version, "digest": version.digest, "created": version.created}


def _done(request: Request, body: dict[str, Any]) -> Response:
    """What has changed also goes into the log."""
    Call.of(request).facts |= {k: body[k] for k in ("version", "digest", "targets") if k in body}
    return json_response(body)
