"""Downloads adapters from the Hugging Face hub, or finds them in its cache."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)

from loraplex.loading import hub
from loraplex.registry.files import CONFIG_FILE, HEAD_FILES, TEXT_FILES, WEIGHTS_FILES
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError, UnavailableError, shown

log = logging.getLogger(__name__)

_SMALL_FILES = (CONFIG_FILE, *TEXT_FILES, *HEAD_FILES)

SizeCheck = Callable[[str, int], None]


def download_adapter(hub_id: str, check_size: SizeCheck = lambda name, size: None) -> Path:
    """`hub_id` is ORG/NAME or ORG/NAME@REVISION. Only an adapter's own files are fetched.

    `check_size` gets each file's name and size before any is fetched, and may raise.
    """
    repo, _, named = hub_id.partition("@")
    revision, unknown = named or None, f"no adapter {shown(hub_id)}, here or on the hub"
    try:
        return _download(repo, revision, check_size)
    except InvalidArgumentError:
        raise
    except HFValidationError:
        raise NotFoundError(unknown) from None
    except RevisionNotFoundError:
        raise NotFoundError(f"{unknown}: the repository has no such revision") from None
    except RemoteEntryNotFoundError:
        raise NotFoundError(f"{unknown}: the repository has no {CONFIG_FILE}") from None
    except Exception as error:  # the HTTP library's errors come through as they are
        reason, is_denied = hub.explain(error), hub.is_denied(error)
    folder = hub.cached_snapshot(repo, CONFIG_FILE, revision)
    if folder and any((folder / name).exists() for name in WEIGHTS_FILES):
        log.warning("%s is read from the cache, as it could not be downloaded: %s", hub_id, reason)
        # PEFT fetches only the config and the weights.
        if try_to_load_from_cache(repo, "tokenizer_config.json", revision=folder.name) is None:
            log.warning("the cache does not say whether %s has a tokenizer of its own", hub_id)
        return folder
    if is_denied:
        raise NotFoundError(f"{unknown}: {reason}")
    raise UnavailableError(
        f"could not download adapter {shown(hub_id)}, which is not in the cache: {reason}"
    )


def _download(repo: str, revision: str | None, check_size: SizeCheck) -> Path:
    # By commit, so that all the files are of one version.
    commit = hub.latest_commit(repo, CONFIG_FILE, revision) or revision
    fetch = partial(hf_hub_download, repo, revision=commit, endpoint=hub.endpoint())

    def is_offered(name: str) -> bool:
        try:
            size = hf_hub_download(
                repo, name, revision=commit, endpoint=hub.endpoint(), dry_run=True
            ).file_size
        except RemoteEntryNotFoundError:
            return False
        check_size(name, size or 0)
        return True

    weights = next(filter(is_offered, WEIGHTS_FILES), None)
    # The weights come last, so a snapshot that has them is whole.
    names = [*filter(is_offered, _SMALL_FILES), *filter(None, [weights])]
    paths = [fetch(name) for name in names]
    # Only now does the cache note which commit the revision means, so that an interrupted
    # download leaves the earlier one in use.
    fetch(CONFIG_FILE, revision=revision)
    return Path(paths[0]).parent
