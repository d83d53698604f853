"""Versions and aliases in a folder, with full disks, kills and edits by hand."""

import asyncio
import errno
import itertools
import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from loraplex import InvalidArgumentError, NotFoundError
from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.admin.store import Store
from loraplex.registry import staging
from loraplex.registry.files import CONFIG_FILE
from loraplex.registry.folder import FolderRegistry
from loraplex_client.gateway import wire
from tests.support.stores import accept, push, roll_back, set_alias


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "adapters").mkdir()
    return root


@pytest.fixture
def store(root):
    return Store(FolderRegistry(root), 3)


def served(root, name, patterns=None, user="", aliases=()):
    terms = AdapterResolver(FolderRegistry(root), aliases, []).resolve(name, patterns, user)
    return "+".join((term.source / CONFIG_FILE).read_text() for term in terms)


def state(root, name="team/a"):
    """All that a user can see of it."""
    history, plain = FolderRegistry(root).history(name), root / name / CONFIG_FILE
    texts = {x.version: served(root, f"{name}@{x.version}") for x in history.versions}
    now = plain.exists() and (plain.read_text(), served(root, name))
    return texts, history.current, now


def test_versions_are_numbered_trimmed_and_never_reused(root, store):
    assert [push(store, "team/a", text) for text in "abcd"] == [1, 2, 3, 4]
    assert state(root) == ({2: "b", 3: "c", 4: "d"}, 4, ("d", "d"))
    assert len(list(root.glob(".loraplex/**/adapter_config.json"))) == 3
    with pytest.raises(NotFoundError):
        served(root, "team/a@1")
    asyncio.run(store.remove("team/a"))
    assert (state(root), (root / "team").exists()) == (({}, None, False), False)
    assert push(store, "team/a", "e") == 5


def test_a_rollback_goes_to_the_version_that_was_replaced(root, store):
    for text in ("good", "bad"):
        push(store, "team/a", text)
    assert roll_back(store, "team/a") == 1
    push(store, "team/a", "worse")
    assert (roll_back(store, "team/a"), served(root, "team/a")) == (1, "good")
    with pytest.raises(InvalidArgumentError, match="no earlier version"):
        roll_back(store, "team/a")
    with pytest.raises(NotFoundError, match="It has 1, 2, 3"):
        roll_back(store, "team/a", 9)
    assert (roll_back(store, "team/a", 3), served(root, "team/a")) == (3, "worse")


def test_files_put_there_by_hand_are_served_and_can_come_back(root, store):
    (config := root / "team/a" / CONFIG_FILE).parent.mkdir(parents=True)
    config.write_text("by hand")
    assert push(store, "team/a", "pushed") == 2
    config.write_text("edited")
    assert state(root) == ({1: "by hand", 2: "pushed"}, None, ("edited", "edited"))
    roll_back(store, "team/a", 1)
    assert state(root) == ({1: "by hand", 2: "pushed", 3: "edited"}, 1, ("by hand", "by hand"))
    shutil.copytree(config.parent, root / "copy")
    assert state(root, "copy") == ({}, None, ("by hand", "by hand"))


def test_an_exact_name_wins_over_a_version_and_stays_hidden(root, store):
    push(store, "a", "version")
    assert served(root, "a@1", ["a"]) == "version"
    push(store, "a@1", "exact")
    assert (served(root, "a@1"), served(root, "a@1", ["a"])) == ("exact", "version")
    with pytest.raises(NotFoundError):
        served(root, "a@1", ["b"])


def test_an_alias_of_the_settings_follows_pushes_and_may_name_a_version(root, store):
    push(store, "a", "one")
    aliases = ["now=a", "then=a@1", f"path={root / 'a'}"]
    resolver = AdapterResolver(FolderRegistry(root), aliases, [])
    push(store, "a", "two")
    assert [resolver.term(x).exact for x in ("now", "then", "path")] == ["a@2", "a@1", "a@2"]


def test_a_split_keeps_each_user_on_one_side_as_the_canary_grows(root, store):
    for text in "ab":
        push(store, "s", text)

    def canaries(share):
        set_alias(store, "prod", {"s@1": 1 - share, "s@2": share})
        return {user for user in range(600) if served(root, "prod", user=f"u{user}") == "b"}

    few, more = canaries(0.1), canaries(0.5)
    assert (40 < len(few) < 80, 260 < len(more) < 340, few < more) == (True, True, True)
    assert Counter(served(root, "prod") for _ in range(60)).keys() == {"a", "b"}


def test_what_an_alias_names_is_kept(root, store):
    push(store, "a", "1")
    set_alias(store, "old", {"a@1:0.5+a@1:0.5": 1})
    for text in "2345":
        push(store, "a", text)
    assert (served(root, "old"), [*state(root, "a")[0]]) == ("1+1", [1, 3, 4, 5])
    with pytest.raises(InvalidArgumentError, match="an alias leads to 'a'"):
        asyncio.run(store.remove("a"))


def test_an_alias_hides_no_adapter_and_forms_no_circle(root, store):
    for name in "ab":
        push(store, name, name)
    set_alias(store, "x", {"a": 1})
    set_alias(store, "y", {"x": 1, "": 0})
    for name, targets, words in [("a", {"b": 1}, "only its versions"), ("x", {"y": 1}, "itself")]:
        with pytest.raises(InvalidArgumentError, match=words):
            set_alias(store, name, targets)
    with pytest.raises(InvalidArgumentError, match="is an alias"):
        push(store, "x", "new")
    set_alias(store, "a", {"a@1": 1})
    assert (push(store, "a", "staged"), served(root, "y")) == (2, "a")
    store.registry.set_targets("x", {"y": 1})  # as two replicas might, at the same moment
    with pytest.raises(InvalidArgumentError, match="circle"):
        served(root, "y")


def test_pushes_at_once_each_get_a_number(root):
    def one(text):
        return push(Store(FolderRegistry(root), 99), "team/a", text), text

    with ThreadPoolExecutor(4) as pool:
        assert dict(pool.map(one, "abcdefgh")) == state(root)[0]
    assert [*state(root)[0]] == [*range(1, 9)]


ACTIONS = {
    "push": lambda store: push(store, "team/a", "new"),
    "rollback": lambda store: roll_back(store, "team/a"),
    "remove": lambda store: asyncio.run(store.remove("team/a")),
}


def run_until_killed(action, root, count):
    """In a child, which dies just before its change of that number to the disk."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    left = itertools.count(count, -1)
    try:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            real = getattr(os, name)
            setattr(
                os, name, lambda *a, real=real, **k: real(*a, **k) if next(left) else os._exit(9)
            )
        action(Store(FolderRegistry(root), 2))
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize("can_exchange", [True, False], ids=["local", "as on NFS"])
@pytest.mark.parametrize("action", ACTIONS)
def test_a_kill_at_any_moment_leaves_the_old_state_or_the_new(
    root, monkeypatch, action, can_exchange
):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    if not can_exchange:
        monkeypatch.setattr(staging, "_EXCHANGE", -1)
    for text in ("first", "second"):
        push(Store(FolderRegistry(root), 2), "team/a", text)
    states, status = [], 9
    while status == 9:
        own = shutil.copytree(root, root.with_name(f"try-{len(states)}"))
        status = run_until_killed(ACTIONS[action], own, len(states))
        staging.clean_up(own)
        states.append(state(own))
        assert [path.name for path in own.glob(".*")] == [".loraplex"]
        assert push(Store(FolderRegistry(own), 2), "team/a", "next") > max(states[-1][0], default=2)
    assert (status, len(states) > 4) == (0, True)
    assert [key for key, _ in itertools.groupby(states)] == [state(root), states[-1]]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("call", ["mkdir", "fsync", "rename"])
def test_a_full_disk_is_507_and_changes_nothing(root, store, monkeypatch, code, call):
    def full(*_, **__):
        raise OSError(code, os.strerror(code))

    push(store, "team/a", "old")
    before = state(root)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, full)
        for name in ("team/a", "other/b"):
            with pytest.raises(Exception, match="Free some space") as caught:
                push(store, name, "new")
            assert wire.error_response(caught.value).status_code == 507
    assert (state(root), {path.name for path in root.iterdir()}) == (before, {".loraplex", "team"})
    assert len(list(root.glob(".loraplex/**/adapter_config.json"))) == 1


def test_a_start_removes_leftovers_and_spares_another_gateways_upload(root, store):
    for name in (".upload-unlocked", ".removed-1"):
        (root / name / "inner").mkdir(parents=True)

    async def check(upload):
        await asyncio.to_thread(staging.clean_up, root)
        return await accept(upload)

    push(store, "team/a", "new", check)
    assert (served(root, "team/a"), [x.name for x in root.glob(".*")]) == ("new", [".loraplex"])


@pytest.mark.parametrize(
    ("change", "words"), [({"format": 2}, "format 2.*Upgrade"), ({"history": 5}, "damaged")]
)
def test_a_record_of_a_later_format_is_refused_and_kept(root, store, change, words):
    push(store, "a", "one")
    (path,) = root.glob(".loraplex/history/a/*.json")
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    for action in (lambda: served(root, "a@1"), lambda: push(store, "a", "two")):
        with pytest.raises(InvalidArgumentError, match=words):
            action()
    assert path.read_text() == text
