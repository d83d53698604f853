"""Reads a model of Triton's vLLM backend as Loraplex's options."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object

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
        ("max_loras", "max_lora_rank", "max_cpu_loras", "lora_extra_vocab_size"),
        "adapters of any rank and number share the pool",
    ),
    **dict.fromkeys(
        ("block_size", "enforce_eager", "swap_space", "distributed_executor_backend"),
        "it only tunes vLLM's engine",
    ),
    **dict.fromkeys(
        ("disable_log_requests", "enable_log_requests", "disable_log_stats"),
        "it only concerns vLLM's log",
    ),
    "enable_chunked_prefill": "long prompts are always split",
    "gpu_memory_utilization": "the pool takes most of what is free. Set --memory or --share",
    "max_model_len": "the context is the model's own",
    "pipeline_parallel_size": "only --tensor-parallel splits a model",
    "trust_remote_code": "no remote code is ever run",
}
_UNKNOWN = "Loraplex has no such setting. Check that your answers do not depend on it"


class _Essential(NamedTuple):
    """A setting without which another model, or other text, would answer."""

    remedy: str
    harmless: tuple[Any, ...] = ()


_IN_FOLDER = "put it in a copy of the model's folder, and give that as MODEL"
_DOWNLOAD = "download that revision, and give its folder as MODEL"
_LACKING = "Loraplex has no equivalent"
_ESSENTIAL = {
    # vLLM takes these only for a checkpoint whose own config says the same.
    "quantization": _Essential(
        "serve a quantised checkpoint, or round a plain one with --quantize",
        ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "mxfp4"),
    ),
    **dict.fromkeys(
        ("quantization_param_path", "qlora_adapter_name_or_path"), _Essential(_LACKING)
    ),
    **dict.fromkeys(("revision", "tokenizer_revision"), _Essential(_DOWNLOAD, ("main",))),
    **dict.fromkeys(
        ("tokenizer", "hf_config_path", "hf_overrides", "model_weights", "mm_processor_kwargs"),
        _Essential(_IN_FOLDER),
    ),
    **dict.fromkeys(
        ("rope_scaling", "rope_theta", "disable_sliding_window", "override_generation_config"),
        _Essential(_IN_FOLDER),
    ),
    **dict.fromkeys(
        ("logits_processors", "long_lora_scaling_factors", "default_mm_loras"), _Essential(_LACKING)
    ),
    **dict.fromkeys(
        ("task", "runner", "convert"),
        _Essential("Loraplex only generates text", ("auto", "generate", "none")),
    ),
    "generation_config": _Essential(_IN_FOLDER, ("auto", "vllm")),
    "tokenizer_mode": _Essential(_LACKING, ("auto", "hf", "slow")),
    "config_format": _Essential(_LACKING, ("auto", "hf")),
    "load_format": _Essential(_LACKING, ("auto", "hf", "pt", "safetensors")),
    "kv_cache_dtype": _Essential("the KV cache is never quantised", ("auto",)),
    "logprobs_mode": _Essential(_LACKING, ("raw_logprobs",)),
}
# Parts of config.pbtxt that do something, and that the new one will not have.
_BLOCKS = ("version_policy", "model_warmup", "response_cache", "rate_limiter")


class Migration(NamedTuple):
    name: str
    options: dict[str, Any]
    left_out: list[str]  # each a setting, and what stands in its place


def read_vllm_model(folder: Path, flags: Mapping[str, Any]) -> Migration:
    """`folder` is the model's, or one of its versions. `flags` win over its files."""
    folder = _find_version(Path(os.path.normpath(folder.absolute())))
    home = folder.parent if folder.name.isdecimal() else folder
    engine = read_object(folder / "model.json")
    _refuse_essentials(engine)
    left_out: list[str] = []
    options = _read_engine(engine, left_out) | _read_config(home / "config.pbtxt", left_out)
    if folder != home and int(folder.name) != 1:
        left_out.append(f"version {folder.name}: the new model is version 1")

    listing, paths = folder / "multi_lora.json", {}
    if _is_true(engine.get("enable_lora")):
        paths = read_object(listing)
    elif listing.exists():
        left_out.append("multi_lora.json: enable_lora is not true, so vLLM does not serve it")
    # The server refuses a name that is given twice.
    replaced = {alias.partition("=")[0] for alias in flags.get("adapter", ())}
    aliases = [_alias(name, path) for name, path in paths.items() if name not in replaced]
    aliases += flags.get("adapter", ())
    return Migration(home.name, {**options, **flags, "adapter": aliases}, left_out)


def _find_version(folder: Path) -> Path:
    """The highest, which is the one that Triton serves by default."""
    if (folder / "model.json").exists():
        return folder
    versions = [path.parent for path in folder.glob("*/model.json") if path.parent.name.isdecimal()]
    if not versions:
        raise InvalidArgumentError(f"{folder} has no model.json, and no version folder with one")
    return max(versions, key=lambda version: int(version.name))


def _refuse_essentials(engine: Mapping[str, Any]) -> None:
    """An error rather than a note, because a script that migrates models reads no notes."""
    lines = [
        f"  {key} = {shown(value)}: {_ESSENTIAL[key].remedy}"
        for key, value in engine.items()
        if key in _ESSENTIAL
        and value
        and value not in _ESSENTIAL[key].harmless
        and not (key in ("tokenizer", "hf_config_path") and value == engine.get("model"))
    ]
    if lines:
        start = "model.json has settings that cannot carry over, and that change the answers:"
        end = "Nothing was written. To go on, remove them from a copy of model.json."
        raise InvalidArgumentError("\n".join([start, *lines, end]))


def _read_engine(engine: Mapping[str, Any], left_out: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in engine.items():
        if value is None or key == "enable_lora" or key in _ESSENTIAL:
            continue
        if key in _RENAMED:
            options[_RENAMED[key]] = value
        elif key == "dtype":
            options[key] = _DTYPES.get(str(value), value)
        elif key == "enable_prefix_caching":
            options["prefix_cache"] = "on" if _is_true(value) else "off"
        else:
            left_out.append(f"{shown(key)} = {shown(value)}: {_NEEDLESS.get(key, _UNKNOWN)}")
    return options


def _is_true(value: object) -> bool:
    """NVIDIA's own samples quote their booleans."""
    return str(value).lower() == "true"


def _alias(name: str, path: object) -> str:
    if not isinstance(path, str) or not path:
        raise InvalidArgumentError(f"multi_lora.json must map {shown(name)} to a path")
    if not name or "=" in name:
        raise InvalidArgumentError(f"multi_lora.json's name {shown(name)} is empty, or has '='")
    # As a target, a bare folder name could be taken for another adapter's name.
    return f"{name}={Path(path).absolute() if Path(path).is_dir() else path}"


def _read_config(config: Path, left_out: list[str]) -> dict[str, Any]:
    """An instance's kind is passed over: vLLM takes a GPU even under KIND_CPU."""
    try:
        text = re.sub(r"#.*", "", config.read_text(errors="replace")) if config.exists() else ""
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {config.name}: {error.strerror}") from None
    groups = " ".join(_blocks(text, "instance_group"))
    for limiter in _blocks(groups, "rate_limiter"):  # whose resources have counts too
        groups = groups.replace(limiter, "")
    options: dict[str, Any] = {}
    if counts := re.findall(r"\bcount\s*:\s*(\d+)", groups):
        options["instances"] = max(1, *map(int, counts))
    lists = re.findall(r"\bgpus\s*:\s*(\[[^]]*]|\d+)", groups)
    if gpus := dict.fromkeys(re.findall(r"\d+", " ".join(lists))):
        options["device"] = "cuda:" + ",".join(gpus)
    keys = re.findall(r"""\bkey\s*:\s*["']([^"']*)""", " ".join(_blocks(text, "parameters")))
    lost = [*map(shown, keys), *(name for name in _BLOCKS if _blocks(text, name))]
    left_out += [f"{what} in config.pbtxt: the new config.pbtxt does not have it" for what in lost]
    return options


def _blocks(text: str, field: str) -> list[str]:
    """Each value of that field in protobuf text, with its brackets."""
    blocks = []
    for start in re.finditer(rf"\b{field}\s*:?\s*(?=[\[{{])", text):
        depth = 0
        for end in range(start.end(), len(text)):
            depth += (text[end] in "[{") - (text[end] in "]}")
            if not depth:
                blocks.append(text[start.end() : end + 1])
                break
    return blocks
