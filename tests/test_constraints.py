"""The tests run on the Triton-lang that the pinned torch brings to a GPU."""

import re
from importlib.metadata import requires, version
from pathlib import Path

CONSTRAINTS = (Path(__file__).parents[1] / "constraints.txt").read_text()
PINS = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", CONSTRAINTS))


def test_triton_lang_is_pinned_for_the_pinned_torch():
    """A CPU build of torch does not name a version, so the pin says which torch it is for."""
    (torch_version,) = re.findall(r"(?m)^triton==.* torch (\S+) requires$", CONSTRAINTS)
    assert torch_version == PINS["torch"], "pin the triton that this torch's wheel on PyPI requires"
    required = re.findall(r"(?m)^triton==([\w.]+)", "\n".join(requires("torch")))
    assert required in ([], [PINS["triton"]])


def test_the_pinned_versions_are_the_installed_ones():
    for name in ("torch", "triton"):
        assert version(name).partition("+")[0] == PINS[name], f"run `make setup` to update {name}"
