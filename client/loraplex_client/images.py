"""Images as callers hold them: bytes, paths, or Pillow's. Pillow itself is not required."""

import base64
import io
import os
from pathlib import Path
from typing import Any, Protocol

from loraplex_client.errors import InvalidArgumentError


class PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


Image = bytes | bytearray | os.PathLike[str] | PillowImage
# The server goes by the bytes, so the client need not tell one format from another.
IMAGE_TYPE = "image/*"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def is_image(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | os.PathLike) or hasattr(value, "getbands")


def image_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    try:
        return (
            Path(image).expanduser().read_bytes() if isinstance(image, os.PathLike) else _png(image)
        )
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read the image: {error}") from None


def data_url(image: Any) -> str:
    return f"data:{IMAGE_TYPE};base64,{base64.b64encode(image_bytes(image)).decode()}"


def _png(image: Any) -> bytes:
    """Lossless, and upright, since the saved copy has no EXIF."""
    from PIL import ImageOps

    image, file = ImageOps.exif_transpose(image), io.BytesIO()
    if image.mode not in _PNG_MODES:
        image = image.convert("I;16" if image.mode == "I" else "RGBA")
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
