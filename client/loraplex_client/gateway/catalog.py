"""GET /v1/adapters: the adapters that a key may see, with their state and traffic."""

import datetime
from collections import Counter
from typing import Any

from fastapi import Request, Response

from loraplex_client.gateway import offload
from loraplex_client.gateway.body import FieldError
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.tenants import Caller
from loraplex_client.gateway.wire import json_response, read_query

_TRAFFIC_DAYS, _MAX_SEARCH, _ENTRY_BYTES = 7, 512, 256


class Catalog:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._upstream = gateway, gateway.upstream

    async def adapters(self, request: Request) -> Response:
        caller, query = self._gateway.identify(request), read_query(request, "search", "limit")
        text, limit = query.get("search", ""), query.get("limit")
        if len(text) > _MAX_SEARCH:
            raise FieldError("search", f"may have up to {_MAX_SEARCH} characters")
        if limit is not None and not (limit.isascii() and limit.isdigit() and len(limit) < 10):
            raise FieldError("limit", "must be a whole number, 0 or more")
        models, data, total = await self._upstream.models(fresh=True), list[dict[str, Any]](), 0
        for model in models:
            prefix = self._upstream.public_name(model, "")
            own = "" if text.casefold() in prefix.casefold() else text.removeprefix(prefix)
            room = None if limit is None else int(limit) - len(data)
            found = await self._upstream.search(model, caller, own, room)
            total += found["total"]
            data += (x | {"name": prefix + x["name"], "model": model} for x in found["adapters"])
        traffic = await self._traffic(caller)
        for entry in data:
            entry |= {count: sums[entry["name"]] for count, sums in traffic.items()}
        cards = [
            {"name": name, **facts, "is_allowed": caller.may_use_base}
            for name, facts in models.items()
        ]
        body = {"object": "list", "data": data, "total": total, "models": cards}
        return json_response(await offload.run(_ENTRY_BYTES * len(data), offload.dump_large, body))

    async def _traffic(self, caller: Caller) -> dict[str, Counter[str]]:
        """By name, with its versions. A key that sees only some adapters sees only its own use."""
        first = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(_TRAFFIC_DAYS - 1)
        filters = {"since": first.isoformat()} | (
            {} if caller.patterns is None else {"tenant": caller.name}
        )
        sums = {count: Counter[str]() for count in ("requests", "completion_tokens")}
        for row in await self._gateway.journal.usage(filters):
            plain, _, number = row["model"].rpartition("@")
            for name in {row["model"], plain if number.isdigit() else row["model"]}:
                for count, own in sums.items():
                    own[name] += row[count]
        return sums
