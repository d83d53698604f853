"""The short form of `make soak`."""

from benchmarks.soak import soak


def test_a_short_soak(tiny, tmp_path):
    first, last = soak(tiny, tmp_path, requests=2000, adapters=100, rounds=2)
    assert last.processes == first.processes
