"""What the name of an adapter's base model says about the weights that it was trained on."""

import re

from loraplex.runtime.errors import shown

# How publishers mark a quantised copy, at the end of the original's name.
_QUANTIZED = re.compile(
    r"([-_.](unsloth|bnb|mlx|[48]-?bits?|nf4|(mx)?fp[48]|int[48]|gptq|awq|dynamic|quantized"
    r"|w[48]a(8|16)))+$"
)


def base_warning(trained_on: str | None, served: str, quantize: str | None) -> str | None:
    """By the last part of each name, since a hub id, its cache and a local copy share only that."""
    if not trained_on or (own := _last(trained_on)) == (other := _last(served)):
        return None
    if _QUANTIZED.sub("", own) != other:
        return f"it was trained on {shown(trained_on)}, not {served!r}"
    remedy = "Serve that model for the answers that it gave in training"
    if quantize is None and re.search("bnb|nf4", own):
        remedy += ", or come close with --quantize nf4-double"
    fact = f"{shown(trained_on)} is a quantised copy of {served!r}"
    return f"it was trained on other weights: {fact}. {remedy}"


def _last(name: str) -> str:
    name = re.sub(r"/snapshots/\w+/?$", "", name.replace("\\", "/")).replace("--", "/")
    return name.rstrip("/").rpartition("/")[2].lower()
