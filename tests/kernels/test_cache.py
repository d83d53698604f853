"""The key of the CPU kernels' cache. A stale entry would run code that is no longer the source."""

import ast
import shutil
import sys
from pathlib import Path

import numba

from loraplex import kernels
from loraplex.kernels.cpu.compiler import cache_key

PACKAGE = Path(kernels.__file__).parent
# They choose the cache's folder and name an error. Nothing of theirs is compiled.
NOT_COMPILED = {"loraplex.runtime.cache_folder", "loraplex.runtime.errors"}


def sources_reached_from(module, found):
    path = Path(sys.modules[module].__file__)
    if module not in NOT_COMPILED and path not in found:
        found.add(path)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("loraplex"):
                names = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                for name in names & sys.modules.keys():
                    sources_reached_from(name, found)
    return found


def test_a_change_to_any_source_that_the_kernels_import_changes_the_key(tmp_path):
    from loraplex.kernels.cpu import cutting, program

    sources = sources_reached_from(cutting.__name__, sources_reached_from(program.__name__, set()))
    assert PACKAGE / "layout.py" in sources
    copy = shutil.copytree(PACKAGE, tmp_path / "kernels")
    keys = {cache_key(copy)}
    assert keys == {cache_key(PACKAGE)}
    for source in sources:
        with (copy / source.relative_to(PACKAGE)).open("a") as file:
            file.write("\n")
        keys.add(cache_key(copy))
    assert len(keys) == 1 + len(sources)


def test_another_level_of_optimisation_changes_the_key(monkeypatch):
    before = cache_key(PACKAGE)
    monkeypatch.setattr(numba.config, "OPT", "another")
    assert cache_key(PACKAGE) != before
