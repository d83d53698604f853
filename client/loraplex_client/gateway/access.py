"""Who is calling."""

import logging
from collections.abc import Mapping
from pathlib import Path

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.gateway.tenants import Caller, checked, digest, read_keys

log = logging.getLogger(__name__)


class Keys:
    """Looked up by digest, so that the time taken says nothing of a key."""

    def __init__(self, options: GatewayOptions) -> None:
        self._is_open = options.api_key is None and options.keys is None
        self.are_unset = self._is_open and options.admin_key is None
        self._fixed: dict[str, Caller] = {}
        for role, key in (("api", options.api_key), ("admin", options.admin_key)):
            if key is not None:
                if digest(checked(key, f"--{role}-key")) in self._fixed:
                    raise InvalidArgumentError("--admin-key must differ from --api-key")
                self._fixed[digest(key)] = Caller(f"({role} key)", is_admin=role == "admin")
        self._path = None if options.keys is None else Path(options.keys)
        self._stamp = self._look()
        self._listed = self._read()

    @property
    def has_tenants(self) -> bool:
        return any(caller.is_tenant for caller in self._listed.values())

    def identify(self, headers: Mapping[str, str]) -> Caller | None:
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self._listed = self._read()
            except InvalidArgumentError as error:
                log.warning("the earlier keys still hold: %s", error)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if key and (
                known := self._fixed.get(own := digest(key.strip())) or self._listed.get(own)
            ):
                return known
        return Caller() if self._is_open else None

    def _look(self) -> object:
        try:
            status = self._path and self._path.stat()
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    def _read(self) -> dict[str, Caller]:
        return {} if self._path is None else read_keys(self._path, set(self._fixed))
