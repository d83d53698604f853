"""The short form of `make soak`."""

import pytest

from benchmarks.soak import soak


@pytest.mark.slow
def test_a_short_soak(tiny, tmp_path):
    first, last = soak(tiny, tmp_path, requests=1000, adapters=100, rounds=2)
    assert last.processes == first.processes
