"""Sends an adapter's folder to a gateway's admin routes, and removes one."""

import tarfile
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx

from loraplex_client.errors import (
    InvalidArgumentError,
    LoraplexError,
    NotFoundError,
    UnreachableError,
)
from loraplex_client.inputs import is_loopback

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
        return _call("PUT", url, key, name, content=spool)


def remove_adapter(url: str, key: str, name: str) -> None:
    _call("DELETE", url, key, name)


def _call(method: str, url: str, key: str, name: str, **body: Any) -> dict[str, Any]:
    base = url.rstrip("/").removesuffix("/v1")
    try:
        reply = httpx.request(
            method,
            f"{base}/admin/adapters/{quote(name, safe='')}",
            headers={"authorization": f"Bearer {key}"},
            timeout=600,
            trust_env=not is_loopback(base),
            **body,
        )
        answer = reply.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise UnreachableError(f"no answer from a gateway at {base}: {error}") from None
    if reply.is_success:
        return answer
    error_body = answer["error"] if isinstance(answer.get("error"), dict) else {}
    if reply.status_code == 404 and not error_body.get("code"):
        raise NotFoundError(f"{base} takes no uploads: start `loraplex serve` with --admin-key")
    kind = InvalidArgumentError if reply.is_client_error else LoraplexError
    raise kind(error_body.get("message") or reply.reason_phrase)
