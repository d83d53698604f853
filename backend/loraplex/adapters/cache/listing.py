"""Describes adapters from their configs. A digest, or a fault in the weights, needs a load."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from loraplex.adapters.cache.host_cache import HostCache
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.readouts import TASK_NAMES
from loraplex.registry.disk_cache import Download
from loraplex.registry.files import CONFIG_FILE, WEIGHTS_FILES
from loraplex.registry.names import Patterns, is_visible, names_in, split_version
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError

Json = dict[str, Any]
# Of a bucket's adapters, where each takes several requests to look up.
_MAX_LOOK_UPS = 200


class Listing:
    def __init__(
        self, resolver: AdapterResolver, cache: HostCache, in_pool: Container[str]
    ) -> None:
        self._resolver, self._cache, self._in_pool = resolver, cache, in_pool

    def named_by(self, adapter_id: str, patterns: Patterns) -> list[Json]:
        """Raises unless the id could be served, by its names alone."""
        is_base = adapter_id in self._resolver.base_names and is_visible(adapter_id, patterns)
        terms = self._resolver.resolve(adapter_id, patterns) if adapter_id and not is_base else []
        return self._describe([*dict.fromkeys(t.name for t in terms)] or [adapter_id], patterns)

    def search(self, patterns: Patterns, text: str = "", limit: int | None = None) -> Json:
        """The first adapters with that text in their names, and how many there are."""
        names = [x for x in self._resolver.names(patterns) if text.casefold() in x.casefold()]
        return {"adapters": self._describe(names[:limit], patterns), "total": len(names)}

    def _describe(self, names: list[str], patterns: Patterns) -> list[Json]:
        registry, listing = self._resolver.registry, list[Json]()
        is_brief = registry and registry.is_remote and len(names) > _MAX_LOOK_UPS
        for name in names:
            try:
                if is_brief and not self._resolver.is_fixed(name):
                    listing.append({"name": name, "tier": "bucket"})
                else:
                    listing.append({"name": name, **self._facts(name, patterns)})
            except (NotFoundError, FileNotFoundError):
                continue  # removed just now
            except (LoraplexError, OSError) as error:
                listing.append({"name": name, "error": str(error)})
        return listing

    def _facts(self, name: str, patterns: Patterns) -> Json:
        if not name or name in self._resolver.base_names:
            return {"tier": "base"}
        if targets := self._resolver.targets(name):
            parts = (split_version(x)[0] for target in targets for x in names_in(target) if x)
            is_shown = all(is_visible(part, patterns) for part in parts)
            return {"tier": "alias"} | ({"targets": targets} if is_shown else {})
        term, facts = self._resolver.term(name), dict[str, Any]()
        (plain, number), source = split_version(term.exact), term.source
        if number and plain == name and self._resolver.registry:
            numbers = [each.version for each in self._resolver.registry.history(name).versions]
            facts = {"version": number, "versions": numbers}
        if isinstance(source, str):
            return {"tier": "hub"}
        if isinstance(source, Download) and not source.folder.exists():
            sizes = (source.sizes[file] for file in WEIGHTS_FILES if file in source.sizes)
            return facts | {"tier": "bucket", "size": next(sizes, 0)}
        return facts | self._read(source.folder if isinstance(source, Download) else source)

    def _read(self, source: Path) -> Json:
        stamp, cached = Stamp.of(source), self._cache.latest(source)
        if cached is None or cached.loading:
            cached = None
        adapter = cached and cached.adapter
        facts: dict[str, Any] = {"size": stamp.weights_bytes, "tier": "disk"}
        if adapter:
            facts["tier"] = "pool" if adapter.digest in self._in_pool else "host"
        if source in self._cache.pinned:
            facts["pinned"] = True
        fault = cached.fault if cached and cached.stamp == stamp else None
        if cached and cached.digest and cached.stamp == stamp:
            facts["digest"] = cached.digest
        if fault and adapter:
            return facts | {"warnings": [f"an earlier version is served, because {fault}"]}
        self._cache.reader.check_sizes(stamp)
        config, warnings = self._cache.reader.check_config((source / CONFIG_FILE).read_bytes())
        facts["rank"] = config.method.ranks[-1]
        if task := TASK_NAMES.get(config.task or "", "embed" if "modules.json" in stamp else None):
            facts["task"] = task
        try:
            warnings += self._cache.reader.check_files(source, stamp)
        except InvalidArgumentError as error:
            fault = fault or str(error)
        if fault:
            facts["error"] = fault
        elif adapter and "digest" in facts:
            warnings = adapter.warnings  # with those that only its weights show
        return facts | ({"warnings": list(warnings)} if warnings else {})
