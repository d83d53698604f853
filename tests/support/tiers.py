"""A pytest plugin: which tests `make test-fast` runs, and the order of files for xdist."""

import os
import sys

import pytest

MARKERS = {
    "slow": "left out of `make test-fast`",
    "sweep": "a further case of a test that `make test` runs. `make test-sweep` runs these",
}


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out slow tests and all servers")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("fast"):
        sys.addaudithook(_refuse_servers)


def pytest_collection_modifyitems(config, items):
    slow = {item for item in items if _is_slow(item)}
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if item in slow])
        items[:] = [item for item in items if item not in slow]
    else:
        # Workers take a file at a time. With the quick files last, they finish together.
        slow_files = {item.path for item in slow}
        items.sort(key=lambda item: item.path not in slow_files)


def _is_slow(item):
    starts_processes = {"server", "operated", "forked_ranks"} & set(item.fixturenames)
    if starts_processes or any(map(item.get_closest_marker, [*MARKERS, "install"])):
        return True
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return is_interpreted and any(isinstance(x, str) and x.startswith("triton") for x in values)


def _refuse_servers(event, arguments):
    """Skips a test at the moment it would start one, however it goes about it."""
    if event == "subprocess.Popen":
        words = {os.fsdecode(word).rpartition("/")[2] for word in arguments[1]}
        if words & {"serve", "gateway", "tritonserver", "loraplex.launch.gateway_process"}:
            pytest.skip("it starts a server")
