"""Reads the TOML file that describes a server with several models."""

import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from loraplex.launch.repository import OPTIONS, TritonModel
from loraplex.launch.server_options import PATHS, ServerOptions
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.settings import Settings

_TABLES = ("server", "defaults", "models")
_EXAMPLES = {"server": "[server]", "defaults": "[defaults]", "aliases": '{ NAME = "TARGET" }'}
_SERVER_KEYS = {option.name for option in fields(ServerOptions)}
_MODEL_KEYS = {*(setting.name for setting in fields(Settings)), *OPTIONS, "aliases"}


def read_config_file(
    path: Path, flags: Mapping[str, Any]
) -> tuple[list[TritonModel], dict[str, Any]]:
    """The models, and the [server] table. `flags` win over the file, for every model."""
    try:
        document = _parse(path.read_text(encoding="utf-8-sig"))
        for key in document:
            if key not in _TABLES:
                raise InvalidArgumentError(_stray(key, document[key]))
        server, defaults, tables = (_table(document, name) for name in _TABLES)
        if not tables:
            raise InvalidArgumentError("it has no [models.NAME] table")
        _check_model_table("defaults", defaults)
        for name in tables:
            _check_model_table(f"models.{name}", _table(tables, name))
        options = {name: _options(defaults) | _options(tables[name]) for name in tables}
        models = [_model(name, own | dict(flags), path) for name, own in options.items()]
        shared = [
            model if "share" in options[model.name] | dict(flags) else _shared(model, models)
            for model in models
        ]
        server = _options(server)
        if misplaced := server.keys() & _MODEL_KEYS:
            raise InvalidArgumentError(f"[server]: {_stray(min(misplaced), None)}")
        for key in PATHS:
            if isinstance(own := server.get(key), str):
                server[key] = str(path.absolute().parent / os.path.expanduser(own))  # noqa: PTH111
        return shared, server
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8. Save it as UTF-8") from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    """Text that was pasted from a page may hold spaces and quotes that only look like TOML's."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+), column (\d+)", str(error))
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
        name = "" if found.isascii() else unicodedata.name(found, ascii(found)).lower()
        raise InvalidArgumentError(f"{error}{name and f': replace the {name} there'}") from None


def _stray(key: str, value: Any) -> str:
    """Where a key that is out of place should go."""
    if isinstance(value, dict) and key != "aliases":
        near = difflib.get_close_matches(key.lower()[:40], _TABLES, 1)
        hint = f". Did you mean {near[0]!r}?" if near else ""
        return f"{shown(key)} is none of the tables [server], [defaults] and [models.NAME]{hint}"
    name = key.replace("-", "_")
    if name in _SERVER_KEYS:
        return f"{shown(key)} belongs under [server]"
    anywhere = "" if name in _MODEL_KEYS else "[server], "
    return f"{shown(key)} belongs under {anywhere}[defaults] or [models.NAME]"


def _check_model_table(title: str, table: Mapping[str, Any]) -> None:
    """Before the defaults are merged in, so that a message names the table at fault."""
    for key, value in _options(table).items():
        if key in _SERVER_KEYS:
            raise InvalidArgumentError(f"[{title}]: {_stray(key, None)}")
        if key == "aliases" and isinstance(value, dict):
            for alias, target in value.items():
                if isinstance(target, dict) or not alias or "=" in alias:
                    raise InvalidArgumentError(
                        f"[{title}]: the alias {shown(alias)} needs a name without '=', and a "
                        'string. A name with a dot needs quotes: "v1.0" = "run/a"'
                    )
        elif key == "adapter" and isinstance(value, dict):
            raise InvalidArgumentError(f"[{title}]: a table of names and targets is `aliases`")
        elif isinstance(value, dict) and key not in _MODEL_KEYS:
            raise InvalidArgumentError(
                f"[{title}]: {shown(key)} is a table. "
                'A name with a dot needs quotes: [models."qwen2.5"]'
            )
    if title == "defaults":
        try:
            own = {k: v for k, v in _options(table).items() if k not in (*OPTIONS, "aliases")}
            Settings.from_parameters(own | {"model": "."}, also=(*OPTIONS, "aliases"))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"[defaults]: {error}") from None


def _table(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(name, {}), dict):
        example = _EXAMPLES.get(name, "[models.NAME]")
        raise InvalidArgumentError(f"{shown(name)} must be a table, as in {example}")
    return table


def _options(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be spelt as the flags are."""
    options = {key.replace("-", "_"): value for key, value in table.items()}
    if len(options) < len(table):
        raise InvalidArgumentError("a table has one key twice, with '-' and with '_'")
    return options


def _model(name: str, options: dict[str, Any], path: Path) -> TritonModel:
    try:
        aliases = _table(options, "aliases")
        options.pop("aliases", None)
        model = TritonModel.from_options(name, options, path.absolute().parent)
        if not all(isinstance(target, str) for target in aliases.values()):
            raise InvalidArgumentError("each of the aliases must be a string")
        pairs = (*model.settings.adapter, *(f"{key}={target}" for key, target in aliases.items()))
        settings = replace(model.settings, adapter=pairs).anchored(path.absolute().parent)
        return replace(model, settings=settings)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"[models.{name}]: {error}") from None


def _shared(model: TritonModel, models: list[TritonModel]) -> TritonModel:
    """Left to its defaults, each model would take all of a GPU's memory, and every core."""

    def overlaps(other: TritonModel) -> bool:
        kinds = {each.device.partition(":")[0] for each in (model, other)}
        if len(kinds) > 1:
            return "auto" in kinds
        return not model.gpus or not other.gpus or not set(model.gpus).isdisjoint(other.gpus)

    return replace(model, settings=replace(model.settings, share=1 / sum(map(overlaps, models))))
