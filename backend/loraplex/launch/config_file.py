"""Reads the TOML file that describes a server with several models."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loraplex.errors import InvalidArgumentError, shown
from loraplex.launch.repository import TritonModel

_TABLES = ("server", "defaults", "models")


def read_config_file(
    path: Path, flags: Mapping[str, Any]
) -> tuple[list[TritonModel], dict[str, Any]]:
    """The models, and the [server] table. `flags` win over the file, for every model."""
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        for key in document:
            if key not in _TABLES:
                raise InvalidArgumentError(
                    f"{shown(key)} belongs under [server], [defaults] or [models.NAME]"
                )
        server, defaults, tables = (_table(document, name) for name in _TABLES)
        if not tables:
            raise InvalidArgumentError("it has no [models.NAME] table")
        options = {name: _options(defaults) | _options(_table(tables, name)) for name in tables}
        models = [_model(name, own | dict(flags), path) for name, own in options.items()]
        shared = [
            model if "share" in options[model.name] | dict(flags) else _shared(model, models)
            for model in models
        ]
        server = _options(server)
        if isinstance(server.get("keys"), str):
            server["keys"] = str(path.absolute().parent / Path(server["keys"]).expanduser())
        return shared, server
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8, which TOML must be") from None
    except (tomllib.TOMLDecodeError, InvalidArgumentError) as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


def _table(parent: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(table := parent.get(name, {}), dict):
        raise InvalidArgumentError(f"{shown(name)} must be a table, as in [models.NAME]")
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
        for key, value in (options | aliases).items():
            if isinstance(value, dict):
                raise InvalidArgumentError(
                    f'{shown(key)} is a table. A name with a dot needs quotes: [models."qwen2.5"]'
                )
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
