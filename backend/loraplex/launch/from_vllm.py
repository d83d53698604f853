"""Reads a model of Triton's vLLM backend as Loraplex's options."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loraplex.errors import InvalidArgumentError, shown
from loraplex.parsing import read_object

_RENAMED = {
    "model": "model",
    "tensor_parallel_size": "tensor_parallel",
    "max_num_seqs": "max_running",
    "max_num_batched_tokens": "max_batch_tokens",
    "kv_cache_memory_bytes": "memory",
}
_DTYPES = {"half": "float16", "float": "float32"}
_NEEDLESS = {
    **dict.fromkeys(
        ("enable_lora", "max_loras", "max_lora_rank", "max_cpu_loras", "lora_extra_vocab_size"),
        "adapters of any rank and number share the pool",
    ),
    "gpu_memory_utilization": "the pool takes most of what is free. Set --memory or --share",
    "max_model_len": "the context is the model's own",
    "trust_remote_code": "no remote code is ever run",
}
# Without these it would be another model, or other text, that answers.
_ESSENTIAL = ("quantization", "tokenizer", "revision", "hf_overrides", "rope_scaling", "rope_theta")


class Migration(NamedTuple):
    name: str
    options: dict[str, Any]
    left_out: list[str]  # each a setting, and what stands in its place


def read_vllm_model(folder: Path, flags: Mapping[str, Any]) -> Migration:
    """`folder` is the model's, or one of its versions. `flags` win over its files."""
    folder = folder.absolute()
    versions = [path.parent for path in folder.glob("*/model.json") if path.parent.name.isdigit()]
    if versions and not (folder / "model.json").exists():
        folder = max(versions, key=lambda version: int(version.name))
    home = folder.parent if folder.name.isdigit() else folder
    if not (folder / "model.json").exists():
        raise InvalidArgumentError(f"{folder} has no model.json, and no version folder with one")
    options: dict[str, Any] = {}
    left_out = []
    for key, value in read_object(folder / "model.json").items():
        if value is None:
            continue
        if key in _RENAMED:
            options[_RENAMED[key]] = value
        elif key == "dtype":
            options[key] = _DTYPES.get(str(value), value)
        elif key == "enable_prefix_caching":
            options["prefix_cache"] = "on" if str(value).lower() == "true" else "off"
        else:
            reason = "ANSWERS MAY DIFFER" if key in _ESSENTIAL else "Loraplex has no such setting"
            left_out.append(f"{shown(key)} = {shown(value)}: {_NEEDLESS.get(key, reason)}")
    if (listing := folder / "multi_lora.json").exists():
        options["adapter"] = [_alias(name, path) for name, path in read_object(listing).items()]
    options |= _read_instances(home / "config.pbtxt", left_out)
    aliases = [*options.get("adapter", ()), *flags.get("adapter", ())]
    return Migration(home.name, {**options, **flags, "adapter": aliases}, left_out)


def _alias(name: str, path: object) -> str:
    if not isinstance(path, str) or not path or "=" in name:
        raise InvalidArgumentError(f"multi_lora.json must map names to paths, unlike {shown(name)}")
    return f"{name}={path}"


def _read_instances(config: Path, left_out: list[str]) -> dict[str, Any]:
    text = re.sub(r"#.*", "", config.read_text(errors="replace")) if config.exists() else ""
    options: dict[str, Any] = {}
    if count := re.search(r"\bcount\s*:\s*(\d+)", text):
        options["instances"] = count[1]
    if gpus := re.search(r"\bgpus\s*:\s*\[([\d,\s]+)\]", text):
        options["device"] = "cuda:" + ",".join(re.findall(r"\d+", gpus[1]))
    elif "KIND_CPU" in text:
        options["device"] = "cpu"
    keys = re.findall(r'\bkey\s*:\s*"([^"]*)"', text)
    left_out += [f"{shown(key)} in config.pbtxt: Loraplex has no such parameter" for key in keys]
    return options
