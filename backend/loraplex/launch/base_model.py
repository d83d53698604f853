"""Finds the base model in the adapters' own configs, when none is given."""

import contextlib
import json
import re
from collections.abc import Mapping
from functools import partial
from itertools import chain, count
from pathlib import Path

from loraplex.adapters.cache.hub import download_adapter
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.reader import check_size
from loraplex.registry.files import CONFIG_FILE
from loraplex.registry.opening import open_registry
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError, shown
from loraplex.runtime.parsing import read_object
from loraplex.runtime.paths import is_url, to_path, to_text
from loraplex.runtime.settings import Settings

# Older models, such as gpt2, have no organisation.
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots", re.ASCII)


class SeveralBasesError(InvalidArgumentError):
    def __init__(self, message: str, config: str) -> None:
        super().__init__(message)
        self.config = config  # a TOML file that serves them all


def find_base(settings: Settings) -> str:
    """The model that the adapters of `settings` name. Its own `model` is not looked at."""
    if is_url(settings.adapters or ""):
        raise InvalidArgumentError(
            "give MODEL, since a bucket's adapters are not read at the start"
        )
    resolver = AdapterResolver(open_registry(settings), settings.adapter, ())
    by_base: dict[str, dict[str, Path | str]] = {}
    spellings: dict[str, str] = {}
    for name in resolver.names():
        # One that cannot be read is refused later, with the reason, like any other.
        with contextlib.suppress(LoraplexError, OSError):
            source = resolver.source(name)
            assert isinstance(source, Path | str)
            limit = partial(check_size, settings.max_adapter_bytes)
            folder = source if isinstance(source, Path) else download_adapter(source, limit)
            if base := named_base(folder):
                key = str(to_path(base).resolve()) if _is_here(base) else base.lower()
                by_base.setdefault(spellings.setdefault(key, base), {})[name] = source
    if len(by_base) > 1:
        ordered = dict(sorted(by_base.items(), key=lambda item: -len(item[1])))
        lines = (f"\n{len(own):6}  {_printable(base)}" for base, own in ordered.items())
        raise SeveralBasesError(
            f"the adapters name {len(ordered)} base models:{''.join(lines)}\nGive one as MODEL. "
            "Or save the TOML that was printed, and serve them all with --config FILE",
            _as_config(ordered),
        )
    return require_usable(next(iter(by_base), None), "MODEL", settings)


def named_base(folder: Path) -> str | None:
    check_size(0, CONFIG_FILE, (folder / CONFIG_FILE).stat().st_size)
    raw = read_object(folder / CONFIG_FILE)
    name = raw.get("base_model_name_or_path" if "peft_type" in raw else "model")  # as mlx-lm's
    return name.strip() or None if isinstance(name, str) and "\0" not in name else None


def require_usable(base: str | None, argument: str, settings: Settings) -> str:
    """`argument` is how the command takes a model."""
    if base is None:
        raise InvalidArgumentError(
            f"no adapter's {CONFIG_FILE} names a base model. Give {argument}"
        )
    if settings.trust_remote_code:
        raise InvalidArgumentError(
            f"with --trust-remote-code, an adapter may not choose whose code runs. If you trust "
            f"{shown(base)}, give it as {argument}"
        )
    if not _is_usable(base):
        found = _IN_HUB_CACHE.search(base)
        raise NotFoundError(
            f"the base model is named as {shown(base)}, a path on the machine that it was trained "
            f"on. Give {argument}: "
            + (f"perhaps {found[1]}/{found[2]}" if found else "a hub id or a folder")
        )
    return base


def _is_here(base: str) -> bool:
    with contextlib.suppress(OSError):
        return (to_path(base) / "config.json").is_file()
    return False


def _is_usable(base: str) -> bool:
    return _is_here(base) or _HUB_ID.fullmatch(base) is not None


def _as_config(by_base: Mapping[str, Mapping[str, Path | str]]) -> str:
    """Each model gets its own adapters by name, so that none is served on another's base."""
    lines, taken = [], set()
    for base, adapters in by_base.items():
        last = re.split(r"[/\\]", base.rstrip("/"))[-1]
        stem = re.sub(r"[^\w-]+", "-", last, flags=re.ASCII).strip("-") or "model"
        name = next(x for x in chain([stem], (f"{stem}-{n}" for n in count(2))) if x not in taken)
        taken.add(name)
        model = to_text(to_path(base).absolute()) if _is_here(base) else base
        note = "" if _is_usable(base) else "  # not on this machine: give its hub id or folder"
        lines += [
            f"[models.{name}]",
            f"model = {_quoted(model)}{note}",
            "",
            f"[models.{name}.aliases]",
        ]
        for alias, source in adapters.items():
            target = source if isinstance(source, str) else to_text(source)
            lines.append(f"{_quoted(alias)} = {_quoted(target)}")
        lines.append("")
    return "\n".join(lines)


def _quoted(text: str) -> str:
    """As a TOML string that a terminal shows as it is."""
    escaped = (
        c if c.isprintable() else f"\\U{ord(c):08X}" for c in re.sub(r'["\\]', r"\\\g<0>", text)
    )
    return f'"{"".join(escaped)}"'


def _printable(text: str) -> str:
    return text if text.isprintable() else json.dumps(text)
