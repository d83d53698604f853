"""Asks the Hugging Face hub, or whatever HF_ENDPOINT names, and says why it gave no answer."""

import os
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError

_TOKEN = "set HF_TOKEN to a token that may read it"


def endpoint() -> str | None:
    return os.environ.get("HF_ENDPOINT")


def latest_commit(repo: str, file: str, revision: str | None = None) -> str | None:
    """Asks once, with a time limit. The library's downloads would retry for half a minute."""
    url = hf_hub_url(repo, file, revision=revision, endpoint=endpoint())
    return get_hf_file_metadata(url, endpoint=endpoint()).commit_hash


def cached_snapshot(repo: str, file: str, revision: str | None = None) -> Path | None:
    """The cache's folder for that revision, if it holds that file."""
    path = try_to_load_from_cache(repo, file, revision=revision)
    return Path(path).parent if isinstance(path, str) else None


def is_denied(error: BaseException) -> bool:
    """Whether the hub answered that there is no such repository for this caller."""
    return isinstance(error, RepositoryNotFoundError) or _status(error) in (401, 403)


def explain(error: BaseException) -> str:
    """The cause, and a remedy."""
    if isinstance(error, GatedRepoError):
        return f"it is gated. Accept its terms on the hub, and {_TOKEN}"
    if isinstance(error, RepositoryNotFoundError):
        return f"the hub does not offer it. If it is private, {_TOKEN}"
    if is_denied(error):
        return f"the hub denies access (HTTP {_status(error)}): {_TOKEN}"
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    if getattr(error, "errno", None):  # of the cache's disk
        return f"{reason}. HF_HOME says where the hub's cache is"
    return f"{reason.rstrip('.')}. Check the network and HF_ENDPOINT, or try again"


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
