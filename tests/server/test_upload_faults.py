"""Uploads that meet a full disk or a killed gateway."""

import asyncio
import errno
import io
import os
import subprocess
import sys
import tarfile

import pytest

from loraplex.registry.files import EMBEDDER_FILE
from loraplex_client.gateway import uploads, wire
from loraplex_client.gateway.app import Gateway
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.uploads import is_uploadable

# Replaces team/a as on NFS, and dies just before the rename with that number.
KILLED_PUSH = """
import asyncio, os, pathlib, sys
from loraplex_client.gateway import uploads

uploads._SETTLE_SECONDS, uploads._EXCHANGE = 0, -1
renames, rename = iter(range(1, 9)), pathlib.Path.rename
pathlib.Path.rename = lambda *x: os._exit(9) if next(renames) == int(sys.argv[2]) else rename(*x)

async def archive():
    yield sys.stdin.buffer.read()

root = pathlib.Path(sys.argv[1])
asyncio.run(uploads.push(root, "team/a", archive(), lambda _: asyncio.sleep(0)))
"""
CONFIG = "team/a/adapter_config.json"


def tar():
    member, file = tarfile.TarInfo("adapter_config.json"), io.BytesIO()
    member.size = 3
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(b"new"))
    return file.getvalue()


def push(root, name, check=lambda _: asyncio.sleep(0)):
    async def archive():
        yield tar()

    asyncio.run(uploads.push(root, name, archive(), check))


def contents(root):
    return {str(x.relative_to(root)): x.is_file() and x.read_text() for x in root.rglob("*")}


def holding(version):
    return {"team": False, "team/a": False, CONFIG: version}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_SETTLE_SECONDS", 0)
    (tmp_path / CONFIG).parent.mkdir(parents=True)
    (tmp_path / CONFIG).write_text("old")
    return tmp_path


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("call", ["mkdir", "fsync", "rename"])
def test_a_full_disk_is_507_and_leaves_nothing(root, monkeypatch, code, call):
    def full(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, call, full)
    with pytest.raises(Exception, match="Free some space") as caught:
        push(root, "other/b")
    assert wire.error_response(caught.value).status_code == 507
    assert contents(root) == holding("old")


@pytest.mark.parametrize(("rename", "version"), [(1, "old"), (2, "old"), (3, "new")])
def test_the_next_start_cleans_up_after_a_kill_and_loses_no_adapter(root, rename, version):
    command = [sys.executable, "-c", KILLED_PUSH, root, str(rename)]
    assert subprocess.run(command, input=tar(), check=False).returncode == 9
    assert (list(root.glob(".upload-*")) != [], (root / CONFIG).exists()) == (True, rename != 2)
    for name in (".upload-unlocked", ".removed-1"):
        (root / name / "inner").mkdir(parents=True)

    async def start():
        async with Gateway(GatewayOptions(adapter_folders={"m": str(root)})).lifespan(None):
            assert contents(root) == holding(version)

    asyncio.run(start())


def test_a_push_keeps_the_file_that_marks_an_embedder():
    assert is_uploadable(EMBEDDER_FILE)


def test_a_start_spares_another_gateways_upload(root):
    push(root, "team/a", lambda _: asyncio.to_thread(uploads.clean_up, root))
    assert contents(root) == holding("new")
