"""Chooses between a native family and hosting the model's own transformers class.

Run as a module, it checks a model's config, so that `serve` need not import torch.
"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from loraplex.models.native import is_native, read_architecture
from loraplex.models.quantization import read_quantization
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.parsing import read_object
from loraplex.runtime.settings import Settings

if TYPE_CHECKING:
    from loraplex.models.spec import ModelSpec


def read_spec(folder: Path, settings: Settings | None = None) -> "ModelSpec":
    """Reads config.json. Raises for a model that cannot be served."""
    settings = settings or Settings(str(folder))
    raw, refusal = read_object(folder / "config.json"), None
    read_quantization(folder)
    if settings.model_impl == "native" or (settings.model_impl == "auto" and is_native(raw)):
        try:
            return read_architecture(folder, settings).spec()
        except InvalidArgumentError as error:
            if settings.model_impl == "native":
                raise
            refusal = error
    from loraplex.models.hosted.builder import read_hosted_spec  # which native models do without

    try:
        for name in ("baichuan_positions", "baichuan_version"):
            if getattr(settings, name):
                raise InvalidArgumentError(f"{name} is set, but the model is no native Baichuan")
        return read_hosted_spec(folder, settings.trust_remote_code)
    except InvalidArgumentError as error:
        raise refusal or error from None


if __name__ == "__main__":
    try:
        read_spec(Path(sys.argv[1]), Settings.from_parameters(json.loads(sys.argv[2])))
    except InvalidArgumentError as refused:
        print(refused)
        sys.exit(2)
