"""The work of finding adapters grows no faster than the number that is asked about."""

import os
from fnmatch import fnmatchcase

import pytest

from loraplex import NotFoundError
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.registry.folder import FolderRegistry

NAMES = sorted(f"team-{team}/run-{run}" for team in range(12) for run in range(5))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("resolver")
    for name in NAMES:
        (root / name).mkdir(parents=True)
        (root / name / "adapter_config.json").touch()
    return root


@pytest.fixture
def scans(monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    return scans


def test_start_up_and_names_scan_no_folder(root, scans):
    resolver = AdapterResolver(FolderRegistry(root), ["prod=team-1/run-1"], [])
    assert resolver.resolve("prod:1+team-2/run-2:1")[0].source == root / "team-1/run-1"
    with pytest.raises(NotFoundError):
        resolver.resolve("team-2/run-9")
    assert resolver.names(["team-3/run-3", "absent"]) == ["team-3/run-3"]
    assert scans == []


@pytest.mark.parametrize(
    ("patterns", "num_scans"),
    [
        (["*"], 1 + 12 + 60),
        (["*/run-1", "team-?/run-2"], 1 + 12 + 60),
        (["team-1/*", "team-2/run-0"], 1 + 1 + 5),
        (["team-1*"], 1 + 3 + 15),
        (["team-4/run-[12]"], 1 + 1 + 5),
    ],
    ids=str,
)
def test_a_listing_scans_only_what_could_match_and_each_once(root, scans, patterns, num_scans):
    expected = [name for name in NAMES if any(fnmatchcase(name, x) for x in patterns)]
    assert AdapterResolver(FolderRegistry(root), [], []).names(patterns) == expected
    assert len(scans) == num_scans


def test_a_link_to_itself_hides_no_neighbour(root, tmp_path):
    (tmp_path / "good").symlink_to(root / NAMES[0])
    (tmp_path / "looped").symlink_to(tmp_path / "looped")
    assert AdapterResolver(FolderRegistry(tmp_path), [], []).names() == ["good"]
