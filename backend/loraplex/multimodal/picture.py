"""One picture of a request: checked from its header at once, and decoded when its turn comes."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.runtime.values import format_size

# By content, whatever the media type says. Pillow's other formats may run outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Processors scale the short side up to a fixed size, so a sliver would become gigabytes.
_MAX_ASPECT = 200

# The limit is ours, and an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class Picture:
    def __init__(self, data: bytes, label: str, settings: Settings) -> None:
        """`label` says where in the request it is."""
        self._data, self.label = data, label
        if len(data) > settings.max_image_bytes:
            raise InvalidArgumentError(
                f"{label} has {format_size(len(data))}, and the limit is "
                f"{format_size(settings.max_image_bytes)} (max_image_bytes)"
            )
        with self._open() as image:
            width, height = image.size
        if width * height > settings.max_image_pixels:
            raise InvalidArgumentError(
                f"{label} is {width} x {height} pixels, and the limit is "
                f"{settings.max_image_pixels} in all (max_image_pixels)"
            )
        if max(width, height) > _MAX_ASPECT * min(width, height):
            raise InvalidArgumentError(
                f"{label} is {width} x {height} pixels: one side may be at most {_MAX_ASPECT} "
                "times the other"
            )
        self.digest = hashlib.sha256(data).digest()

    def decode(self) -> Image.Image:
        """As a viewer shows it: the first frame, upright, on white, in RGB."""
        with self._open() as image:
            image.load()
            upright = _upright(image)
            if upright.mode.startswith("I"):
                upright = _narrowed(upright)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")

    @contextmanager
    def _open(self) -> Iterator[Image.Image]:
        try:
            with Image.open(io.BytesIO(self._data), formats=_FORMATS) as image:
                yield image
        except UnidentifiedImageError:
            raise InvalidArgumentError(
                f"{self.label} is not a PNG, JPEG, WebP or GIF image. It starts with "
                f"{self._data[:12]!r}. If that is base64, end its type with ;base64"
            ) from None
        except Image.DecompressionBombError as error:
            raise InvalidArgumentError(f"{self.label} has too many pixels: {error}") from None
        except Exception as error:  # each decoder fails in its own way
            raise InvalidArgumentError(f"{self.label} is cut off or damaged: {error}") from None


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # viewers pass over damaged metadata too
        return image
    return image


def _narrowed(image: Image.Image) -> Image.Image:
    """16-bit grey, of which Pillow would turn all above 255 white."""
    values = np.asarray(image)
    grey = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
    return Image.fromarray(grey.astype(np.uint8))
