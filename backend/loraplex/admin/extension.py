"""Adds to a gateway the routes that `serve`'s options ask for."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI, Request, Response

from loraplex.admin.routes import AdminRoutes
from loraplex.admin.store import Store
from loraplex.admin.trainers import TrainerRoutes
from loraplex.registry import staging
from loraplex.registry.opening import open_registry
from loraplex.runtime.errors import LoraplexError
from loraplex.runtime.settings import Settings
from loraplex_client.errors import error_from_message
from loraplex_client.gateway.handlers import Gateway
from loraplex_client.gateway.wire import error_response


@dataclass(frozen=True)
class Administration:
    settings: dict[str, dict[str, str]]  # by model, as parameters
    max_upload: int
    keep_versions: int
    load_from: str | None

    def __call__(self, app: FastAPI, gateway: Gateway) -> None:
        options, stores = gateway.options, {}
        if not (options.admin_key or options.keys or self.load_from):
            return
        for model, parameters in self.settings.items():
            try:
                registry = open_registry(Settings.from_parameters(parameters))
            except LoraplexError as error:
                raise error_from_message(error.wire_message) from None
            if registry:
                staging.clean_up(registry.staging)
                stores[model] = Store(registry, self.keep_versions)
        admin = AdminRoutes(gateway, stores, self.max_upload)
        if options.admin_key or options.keys:
            admin.add_to(app)
        if self.load_from:
            TrainerRoutes(admin, Path(self.load_from)).add_to(app)

        async def refuse(_: Request, error: Exception) -> Response:
            assert isinstance(error, LoraplexError)
            return error_response(error_from_message(error.wire_message))

        app.add_exception_handler(LoraplexError, refuse)
