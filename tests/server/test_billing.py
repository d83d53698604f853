"""The short form of the soak with kills."""

import pytest

from benchmarks.billing import soak


@pytest.mark.slow
def test_the_bill_is_what_the_clients_counted_but_for_what_a_kill_loses(tiny, tmp_path):
    calm, killed = soak(tiny, tmp_path, 240, [None, "gateway"])
    for counted, bill in (calm["acme"], calm["globex"]):
        assert (bill, counted["requests"] > 40) == (counted, True)
    assert killed["acme"][1]["requests"] > 0
