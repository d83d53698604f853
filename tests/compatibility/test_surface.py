"""What each release offered to programs and scripts is still offered. Additions pass."""

import os
import pkgutil
import shutil
import subprocess
import sys
from collections import namedtuple
from collections.abc import Iterator
from dataclasses import make_dataclass
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

import loraplex
from tests.compatibility import release, surface
from tests.support.server import LORAPLEX

SCRIPTS = release.scripts(Path(__file__).parents[2])


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_every_call_of_the_python_api_still_fits(recorded, package):
    old, new = release.read(recorded, "api")[package], surface.exports(package)
    assert old.keys() <= new.keys()
    breaks = {name: [*surface.api_breaks(old[name], surface.describe(new[name]))] for name in old}
    assert not {name: found for name, found in breaks.items() if found}


@pytest.mark.parametrize("package", surface.PACKAGES)
def test_every_type_that_is_returned_is_exported(package):
    exported = surface.exports(package).values()
    assert not surface.returned_types(exported) - {*exported}


def test_types_are_found_inside_containers_and_fields():
    def updates() -> Iterator[list[loraplex.Update] | None]: ...

    found = {kind.__name__ for kind in surface.returned_types([updates])}
    assert found >= {"Update", "Output", "Request", "Chunk", "LoraplexError"}


def test_every_command_and_flag_is_still_taken(recorded):
    old, new = release.read(recorded, "commands"), surface.describe_commands(SCRIPTS)
    assert old.keys() <= new.keys()
    assert not [(name, x) for name in old for x in surface.command_breaks(old[name], new[name])]


@pytest.mark.parametrize("module", ["loraplex", "loraplex_client.gateway"])
def test_the_commands_run_as_modules(module):
    assert b"usage:" in subprocess.check_output([sys.executable, "-m", module, "--help"])


def test_the_cache_follows_its_variable(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([*LORAPLEX, "tritonserver", "--help"], env=env, capture_output=True)
    assert (tmp_path / "loraplex").is_dir()


def test_init_replaces_a_stored_repository_with_one_that_its_clients_can_call(
    recorded, home, tmp_path, monkeypatch
):
    monkeypatch.chdir(home)
    shutil.copytree("repository", tmp_path, dirs_exist_ok=True)
    for line in release.read(recorded, "inits"):
        assert pkgutil.resolve_name(SCRIPTS["loraplex"])([*line.split(), "-o", str(tmp_path)]) == 0
    for name in ("stored", "stored-vllm"):
        old, new = (
            text_format.Parse((folder / name / "config.pbtxt").read_text(), ModelConfig())
            for folder in (home / "repository", tmp_path)
        )
        assert not [tensor for tensor in old.input if tensor not in new.input]
        assert not [tensor for tensor in old.output if tensor not in new.output]
        assert all(tensor.optional for tensor in new.input)
        assert {key: new.parameters.get(key) for key in old.parameters} == dict(old.parameters)
        for field in ("max_batch_size", "model_transaction_policy", "instance_group"):
            assert getattr(old, field) == getattr(new, field)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **rest: 0, []),
        (lambda a=0, b=1, c=2, **others: 0, []),
        (lambda x=0, b=1, *, c=2, **rest: 0, ["a is gone"]),
        (lambda a, d=0, b=1, *, c=2, **rest: 0, ["b has moved"]),
        (lambda a, *, b=1, c=2, **rest: 0, ["b has moved"]),
        (lambda a, b=1, *, c=3, **rest: 0, ["the default of c was 2"]),
        (lambda a, b, *, c=2, **rest: 0, ["the default of b was 1"]),
        (lambda a, b=1, *, c=2, d, **rest: 0, ["d is new and required"]),
        (lambda a, b=1, *, c=2: 0, ["rest is gone"]),
    ],
)
def test_signatures_are_compared_by_the_calls_that_fit(new, expected):
    old = surface.describe(lambda a, b=1, *, c=2, **rest: 0)
    assert [*surface.api_breaks(old, surface.describe(new))] == expected


def test_a_dataclass_may_grow_at_its_end_and_a_tuple_may_not():
    def breaks(old, new):
        return [*surface.api_breaks(surface.describe(old), surface.describe(new))]

    assert not breaks(make_dataclass("A", ["a"]), make_dataclass("A", ["a", ("b", int, 0)]))
    assert breaks(namedtuple("A", "a"), namedtuple("A", "a b", defaults=[0])) == [
        "its length was 1"
    ]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"values": 0}, "--flag takes another number of values"),
        ({"repeats": False}, "--flag no longer repeats"),
        ({"choices": ["a", "c"]}, "--flag has lost a choice"),
        ({"default": "'b'"}, "the default of --flag was 'a'"),
        ({"variables": []}, "--flag does not read $KEY"),
        ({"is_required": True}, "--flag has become required"),
    ],
)
def test_a_changed_flag_is_noticed(change, expected):
    old = {"values": None, "repeats": True, "is_required": False, "choices": ["a", "b"]}
    old |= {"default": "'a'", "variables": ["KEY"]}
    new = {"--flag": old | change, "--added": old}
    assert [*surface.command_breaks({"--flag": old}, new)] == [expected]
