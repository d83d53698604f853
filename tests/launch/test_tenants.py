"""Tenants' tables, limits and usage, with no server."""

import csv
import hashlib
import json
import sqlite3

import pytest
from fastapi import HTTPException

from loraplex.launch.cli import main
from loraplex_client import InvalidArgumentError, NotFoundError
from loraplex_client.gateway.limits import Allowance
from loraplex_client.gateway.responses.store import ResponseStore, Stored
from loraplex_client.gateway.tenants import Limits, digest, read_keys
from loraplex_client.usage import FILE, UsageStore

HASH = hashlib.sha256(b"second").hexdigest().upper()
TABLE = f'old = ["a"]\n[tenants.acme]\nkeys = ["first", "sha256:{HASH}"]\nbase_model = false\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tenant_has_several_keys_beside_the_plain_ones(tmp_path, encoding):
    (path := tmp_path / "keys").write_text(TABLE, encoding, newline="\r\n")
    callers = read_keys(path, set())
    assert callers.keys() == {*map(digest, ("old", "first", "second"))}
    old, acme = callers[digest("old")], callers[digest("second")]
    assert (acme.name, acme.patterns, acme.may_use_base, acme.pushes) == (
        "acme",
        ["acme/*"],
        False,
        [],
    )
    assert (old.is_tenant, old.may_use_base, old.patterns) == (False, True, ["a"])


@pytest.mark.parametrize("value", [["a"], {"chat": ["a"]}])
def test_a_key_that_is_spelt_tenants_is_still_a_key(tmp_path, value):
    (path := tmp_path / "keys").write_text(json.dumps({"tenants": value}))
    assert read_keys(path, set())[digest("tenants")].patterns == value


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('keys = ["secret"]\n"secret-2" = ["a"]', "line 2 .* goes above"),
        ('keys = ["secret"]\nrequests_per_minute = 0', "above 0"),
        ('keys = ["secret"]\nbase_model = "false"', "true or false"),
        ('keys = ["secret"]\nweight = nan', "weight"),
        ('keys = ["sha256:secret"]', "64 hex digits"),
        ('keys = ["secret"]\n[tenants.b]\nkeys = ["secret"]', "given twice"),
        ('adapters = ["a"]', "keys = "),
    ],
)
def test_a_bad_table_is_named_and_never_quoted(tmp_path, lines, words):
    (path := tmp_path / "keys").write_text(f"[tenants.a]\n{lines}")
    with pytest.raises(InvalidArgumentError, match=words) as caught:
        read_keys(path, set())
    assert "secret" not in str(caught.value)


def wait_after(allowance, limits):
    try:
        allowance.enter(limits)
    except HTTPException as refusal:
        return int(refusal.headers["retry-after"])
    return 0


def test_each_limit_refuses_until_the_time_that_it_names():
    now = [0.0]
    allowance, limits = Allowance(lambda: now[0]), Limits(requests_per_minute=2)
    assert [wait_after(allowance, limits) for _ in range(3)] == [0, 0, 30]
    assert allowance.headers()["x-ratelimit-reset-requests"] == "60s"
    now[0] += 30
    assert [wait_after(allowance, limits) for _ in range(2)] == [0, 30]

    allowance, limits = Allowance(lambda: now[0]), Limits(tokens_per_minute=60, max_open_requests=1)
    assert [wait_after(allowance, limits) for _ in range(2)] == [0, 1]
    allowance.spend(100)
    allowance.leave()
    assert (wait_after(allowance, limits), allowance.headers()["x-ratelimit-remaining-tokens"]) == (
        41,
        "0",
    )
    now[0] += 41
    assert wait_after(allowance, limits) == 0


def test_replicas_add_up_into_a_csv_that_runs_no_formula(tmp_path, capsys):
    names = ["=cmd|' /c calc'!A1", "+1", "-1", "@a", "\t=1", 'a;=1,"b"\n']
    for replica in "ab":
        rows = [
            ("acme", name, day, 1, 10, 2, 5)
            for name in names
            for day in ("2026-01-31", "2026-02-01")
        ]
        UsageStore(tmp_path / replica).add(rows)
    states = [f"--state={tmp_path / name}" for name in ("a", "b", "a/../a")]
    assert main(["usage", *states, "--since=2026-02-01", "--csv", str(tmp_path / "bill.csv")]) == 0
    with (tmp_path / "bill.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:4] == ["tenant", "model", "day", "requests"]
    assert {row[1] for row in rows} == {*(f"'{name}" for name in names[:-1]), names[-1]}
    assert {tuple(row[2:]) for row in rows} == {("2026-02-01", "2", "20", "4", "10")}
    for flags, words in [
        ([f"--state={tmp_path}"], "has no usage"),
        ([states[0], "--since=May"], "a day"),
    ]:
        assert (main(["usage", *flags]), words in capsys.readouterr().err) == (1, True)


def test_usage_of_a_later_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / FILE).execute("PRAGMA user_version = 2").close()
    with pytest.raises(InvalidArgumentError, match=r"format 2.*Upgrade"):
        UsageStore(tmp_path)


def test_a_flood_of_stored_responses_evicts_only_its_owners():
    now, item = [0.0], Stored(b"r" * 1000, b"m")
    store = ResponseStore(5 * item.size, lambda: now[0])
    store.put("quiet", "q", item)
    for number in range(50):
        store.put("loud", str(number), item)
    assert store.get("quiet", "q") == store.get("loud", "46") == item
    for owner, response_id, age in [("loud", "45", 0), ("loud", "q", 0), ("quiet", "q", 86400)]:
        now[0] = age
        with pytest.raises(NotFoundError):
            store.get(owner, response_id)
