"""Downloads adapters from the Hugging Face hub, or from whatever HF_ENDPOINT names."""

import os
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from loraplex.adapters.files import CONFIG_FILE, TEXT_FILES, WEIGHTS_FILES
from loraplex.errors import NotFoundError, UnavailableError, shown


def download_adapter(hub_id: str) -> Path:
    """`hub_id` is ORG/NAME or ORG/NAME@REVISION. Only an adapter's own files are fetched."""
    repo, _, revision = hub_id.partition("@")

    def fetch(name: str) -> Path | None:
        try:
            endpoint = os.environ.get("HF_ENDPOINT")
            return Path(hf_hub_download(repo, name, revision=revision or None, endpoint=endpoint))
        except LocalEntryNotFoundError:  # the hub did not answer, which says nothing of the file
            raise
        except EntryNotFoundError:
            return None

    try:
        if config := fetch(CONFIG_FILE):
            revision = config.parent.name  # the commit, so that all the files are of one version
            any(map(fetch, WEIGHTS_FILES))
            for name in TEXT_FILES:
                fetch(name)
            return config.parent
    except (RepositoryNotFoundError, RevisionNotFoundError, HFValidationError):
        pass
    except Exception as error:  # the HTTP library's errors come through as they are
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableError(f"could not download adapter {shown(hub_id)}: {reason}") from None
    raise NotFoundError(f"no adapter {shown(hub_id)}, here or on the hub")
