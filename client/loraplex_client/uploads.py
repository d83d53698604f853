"""Sends an adapter's folder to a gateway's admin routes, and removes one."""

import tarfile
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

from loraplex_client.errors import (
    InvalidArgumentError,
)
from loraplex_client.gateway_http import call_gateway

CONFIG_FILE = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapters.safetensors")
_FILES = (
    CONFIG_FILE,
    *_WEIGHTS,
    *("added_tokens.json", "merges.txt", "special_tokens_map.json", "vocab.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "generation_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
    *("preprocessor_config.json", "processor_config.json"),
    *("spiece.model", "vocab.txt", "config.json", "config_sentence_transformers.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
    *(f"{n}_Dense/{name}" for n in (2, 3, 4) for name in ("config.json", "model.safetensors")),
)


def is_uploadable(name: str) -> bool:
    return name in _FILES


def push_adapter(url: str, key: str, name: str, folder: Path) -> dict[str, Any]:
    """Sends only the files that are served, and so no trainer's checkpoints."""
    found = [file for file in _FILES if (folder / file).is_file()]
    if CONFIG_FILE not in found or not set(_WEIGHTS) & set(found):
        raise InvalidArgumentError(
            f"{folder} needs {CONFIG_FILE} and {_WEIGHTS[0]}. Only safetensors can be pushed"
        )
    with tempfile.TemporaryFile() as spool:
        with tarfile.open(fileobj=spool, mode="w", dereference=True) as archive:
            for file in found:
                archive.add(folder / file, file)
        spool.seek(0)
        return call_gateway("PUT", url, key, admin_route("adapters", name), content=spool)


def remove_adapter(url: str, key: str, name: str) -> None:
    call_gateway("DELETE", url, key, admin_route("adapters", name))


def admin_route(kind: str, name: str) -> str:
    return f"/admin/{kind}/{quote(name, safe='')}"
