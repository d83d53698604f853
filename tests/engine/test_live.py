"""Adapters that come, change and go while the engine runs, and more of them than fit."""

import gc
import itertools
import os
import shutil
import threading
import time

import pytest

from loraplex import InvalidArgumentError, NotFoundError
from loraplex.adapters.cache import entries
from loraplex.adapters.peft import reader
from loraplex.kernels.tiling import TiledAdapter
from tests.support.engines import check_staggered, greedy, make_engine, ready_on_submit, step_until
from tests.support.folders import edit_config
from tests.support.tiny import random_prompt

PROMPT = random_prompt(64)


@pytest.fixture
def live(tiny, tmp_path):
    live = tiny.copy(tmp_path)
    shutil.copytree(live.adapters / "full", live.adapters / "x")
    return live


def assert_is(engine, tiny, name, original):
    tiny.judge.check(original, PROMPT, engine.generate([greedy(PROMPT, name)])[0][0])


def listing(engine):
    return {entry["name"]: entry for entry in engine.adapters()}


def test_a_folder_copied_in_is_served_on_its_first_request(tiny, live):
    with make_engine(live) as engine:
        assert_is(engine, tiny, "q-v", "q-v")
        shutil.copytree(tiny.adapters / "wide", live.adapters / "new" / "rank-128")
        assert_is(engine, tiny, "new/rank-128", "wide")


def test_start_up_and_listing_read_no_weights(live, monkeypatch):
    reads, read = [], reader.file_bytes
    monkeypatch.setattr(reader, "file_bytes", lambda path: reads.append(path) or read(path))
    (live.adapters / "x" / "adapter_model.safetensors").write_bytes(b"junk")
    edit_config(live.adapters / "wide", peft_type="XLORA")
    with make_engine(live) as engine:
        before, size = (
            listing(engine),
            (live.adapters / "q-v/adapter_model.safetensors").stat().st_size,
        )
        assert not reads
        assert before["x"] == {"name": "x", "rank": 17, "size": 4, "tier": "disk"}
        assert "'XLORA'" in before["wide"]["error"]
        ((output,),) = engine.generate([greedy([5], "q-v")])
        with pytest.raises(InvalidArgumentError):
            engine.generate([greedy([5], "x")])
        after = listing(engine)
    expected = {"rank": 1, "size": size, "tier": "pool", "digest": output.adapter_digest}
    assert after["q-v"] == {"name": "q-v", **expected}
    assert "cut off" in after["x"]["error"]


def test_an_overwrite_that_keeps_size_inode_and_times_is_noticed(tiny, live, settle):
    path = live.adapters / "x" / "adapter_config.json"
    settle()
    with make_engine(live) as engine:
        assert_is(engine, tiny, "x", "full")
        times = path.stat()
        path.write_text(path.read_text().replace('"lora_alpha": 20', '"lora_alpha": 10'))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        settle()
        assert_is(engine, tiny, "x", "full:0.5")


def test_a_half_written_replacement_does_not_displace_a_working_version(tiny, live, settle):
    new, folder = tiny.adapters / "wide", live.adapters / "x"
    weights = (new / "adapter_model.safetensors").read_bytes()
    settle()
    with make_engine(live) as engine:
        assert_is(engine, tiny, "x", "full")
        edit_config(folder, lora_alpha=1)  # which would load, beside the old weights
        assert_is(engine, tiny, "x", "full")
        shutil.copy(new / "adapter_config.json", folder)
        (folder / "adapter_model.safetensors").write_bytes(weights[:9000])
        settle()
        assert_is(engine, tiny, "x", "full")
        assert "an earlier version is served" in listing(engine)["x"]["warnings"][0]
        (folder / "adapter_model.safetensors").write_bytes(weights)
        settle()
        assert_is(engine, tiny, "x", "wide")
        edit_config(folder, init_lora_weights="loftq")  # whole, and so no accident
        settle()
        with pytest.raises(InvalidArgumentError, match="loftq"):
            engine.generate([greedy([5], "x")])


def test_a_cold_adapter_is_not_read_between_its_new_config_and_its_new_weights(
    tiny, live, settle, monkeypatch
):
    new, folder = tiny.adapters / "wide", live.adapters / "x"
    monkeypatch.setattr(entries, "SETTLE_SECONDS", 60)  # however late the timer's thread runs
    with make_engine(live) as engine:
        settle()
        shutil.copy(new / "adapter_config.json", folder)
        weights = shutil.copy(new / "adapter_model.safetensors", live.adapters)
        threading.Timer(0.2, os.replace, [weights, folder / "adapter_model.safetensors"]).start()
        assert_is(engine, tiny, "x", "wide")


def test_a_folder_that_never_comes_to_rest_still_moves_on(live, settle, monkeypatch):
    monkeypatch.setattr(entries, "SETTLE_SECONDS", 0.1)
    settle()
    with make_engine(live) as engine:
        digests = set()
        for alpha in range(1, 8):
            edit_config(live.adapters / "x", lora_alpha=alpha)
            digests.add(engine.generate([greedy([5], "x", 1)])[0][0].adapter_digest)
            time.sleep(0.03)
    assert len(digests) > 1


def test_an_adapter_replaced_while_its_request_waits_for_room_is_served(tiny, live):
    with make_engine(live, host_cache="100KiB") as engine:
        engine.submit(greedy([5], "full", 50))
        step_until(engine, lambda _: engine.info()["running"])
        engine.submit(waiting := greedy(PROMPT, "x"))
        time.sleep(0.1)
        shutil.copytree(tiny.adapters / "wide", live.adapters / "x", dirs_exist_ok=True)
        last = step_until(engine, lambda updates: len(updates) == 2)[-1]
    assert last.request is waiting
    tiny.judge.check("wide", PROMPT, last.outputs[0])


def test_a_preempted_request_finishes_on_its_version_after_the_files_are_gone(tiny, live, settle):
    with make_engine(live, memory="340KiB", host_cache="200KiB") as engine:
        old, young = greedy(random_prompt(9), None, 300), greedy(PROMPT, "x", 250)
        engine.submit(old)
        step_until(engine, lambda _: engine.info()["running"] == 1)
        with ready_on_submit(engine):
            engine.submit(young)
        step_until(engine, lambda _: engine.info()["preemptions"])
        shutil.rmtree(live.adapters / "x")
        settle()
        engine.submit(greedy([5], "x"))
        engine.submit(greedy([5], "wide"))
        updates = step_until(engine, lambda updates: len(updates) == 4)
    assert [type(u.error) for u in updates if u.error] == [NotFoundError]
    tiny.judge.check("full", PROMPT, next(u for u in updates if u.request is young).outputs[0])


def test_adding_and_removing_a_hundred_times_returns_all_memory(tiny, live):
    def count_tiled():
        gc.collect()
        return sum(type(item) is TiledAdapter for item in gc.get_objects())

    with make_engine(live) as engine:
        before = count_tiled()
        for i in range(100):
            folder = shutil.copytree(tiny.adapters / "q-v", live.adapters / f"n{i % 50}")
            edit_config(folder, lora_alpha=i + 1)
            engine.generate([greedy([5], folder.name, 1)])
            shutil.rmtree(folder)
        step_until(engine, lambda _: not engine.info()["host_cache_bytes"])
        engine.step(0)
        assert engine.info()["adapter_pages"] == 0
        assert count_tiled() <= before + 4  # an idle worker thread may hold its last task


def test_the_host_cache_stays_in_bounds_and_keeps_what_is_used_most(tiny, live, settle):
    for i in range(20):
        edit_config(shutil.copytree(tiny.adapters / "full", live.adapters / str(i)), lora_alpha=i)
    settle()
    with make_engine(live, host_cache="700KiB", memory="330KiB") as engine:
        for i in range(20):
            engine.submit(greedy([5], str(i)))
        sizes = []
        step_until(
            engine, lambda u: sizes.append(engine.info()["host_cache_bytes"]) or len(u) == 20
        )
        assert max(sizes) <= 700 * 1024 + 4 * 40_000  # a read in progress counts as its file's size
        for name in "00012345":
            engine.generate([greedy([5], name, 1)])
        kept = {name for name, entry in listing(engine).items() if entry["tier"] != "disk"}
        assert {"0", "5"} <= kept
        assert "1" not in kept


def test_a_waiting_requests_adapter_is_prefetched(tiny):
    with make_engine(tiny, max_batch_tokens=1) as engine:
        engine.submit(greedy([5], None, 300))
        step_until(engine, lambda _: engine.info()["running"])
        with ready_on_submit(engine):
            engine.submit(greedy([5], "wide"))
        step_until(engine, lambda _: engine.info()["waiting"])
        assert listing(engine)["wide"]["tier"] == "host"


@pytest.mark.parametrize("room", [{"memory": "330KiB"}, {"host_cache": "230KiB"}], ids=str)
def test_a_cold_adapters_wait_is_bounded_however_busy_another_is(tiny, room):
    with make_engine(tiny, **room) as engine:
        cold, latest = greedy([5], "wide"), engine._loop._intake.adapters.cache._latest
        for turn in range(150):
            engine.submit(cold if turn == 20 else greedy([5], "full", 10))
            time.sleep(0.003)
            while any(version.loading for version in list(latest.values())):
                time.sleep(0.003)  # turns count the wait for room, and not the disk's time
            if any(update.request is cold and update.outputs for update in engine.step()):
                break
        assert 20 < turn < 149


def test_a_chunked_prefill_keeps_its_room_while_others_come_and_are_cancelled(tiny, monkeypatch):
    with make_engine(tiny, memory="480KiB", max_batch_tokens=8) as engine:
        doomed = [greedy(random_prompt(50), name, 90) for name in ("wide", "team/mlp")]
        for request in doomed:
            engine.submit(request)
        step_until(engine, lambda _: engine.info()["running"])
        step, turns = engine.step, itertools.count()

        def step_and_cancel():
            if next(turns) == 20:  # before either can have finished
                for request in doomed:
                    engine.abort(request)
            return step()

        monkeypatch.setattr(engine, "step", step_and_cancel)
        names = ["full", "wide", "q-v", None]
        requests = [greedy(random_prompt(90), name, 99) for name in names]
        check_staggered(engine, tiny.judge, requests, gap=1)


def test_pinned_adapters_load_at_start_and_stay(tiny, live, settle):
    settle()
    with make_engine(live, pin=["team/mlp"], memory="340KiB", host_cache="300KiB") as engine:
        for name in ("full", "wide", "full"):
            assert listing(engine)["team/mlp"]["tier"] == "pool"
            assert_is(engine, tiny, name, name)
        assert_is(engine, tiny, "team/mlp", "team/mlp")
        assert engine.info()["adapter_loads"] == 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pin": ["nobody"]}, "cannot pin 'nobody'"),
        ({"pin": ["full"], "memory": "100KiB"}, "raise --memory"),
        ({"pin": ["full"], "host_cache": "100KiB"}, "raise --host-cache"),
        ({"adapter": ["a=/no/such/folder"]}, "no adapter's folder, name or hub id"),
        ({"adapter": ["a=full", "a=wide"]}, "'a' twice"),
        ({"adapter": ["full"]}, "NAME=PATH_OR_HUB_ID"),
    ],
)
def test_bad_pins_and_aliases_stop_the_start(tiny, settings, message):
    with pytest.raises(InvalidArgumentError, match=message):
        make_engine(tiny, **settings)


def test_aliases_and_links(tiny, live):
    (live.adapters / "link").symlink_to(tiny.adapters / "q-v")
    (live.adapters / "team" / "loop").symlink_to(live.adapters)
    aliases = ["prod=team/mlp", f"far={tiny.adapters / 'wide'}", "again=far", "odd:1=full"]
    with make_engine(live, adapter=aliases) as engine:
        originals = {"prod": "team/mlp", "again": "wide", "link": "q-v", "odd:1": "full"}
        for name, original in originals.items():
            assert_is(engine, tiny, name, original)
        assert_is(engine, tiny, "far:0.5+link:1", "wide:0.5+q-v:1")
        assert len(listing(engine)) == 10
