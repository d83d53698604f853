"""Chunked prompts, and pictures as people save them."""

import base64
import logging
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from loraplex import Chunk, InvalidArgumentError, Request, Settings
from loraplex.multimodal.picture import Picture
from tests.support.engines import make_engine
from tests.support.vision import file_of, image_part, picture, show

IMAGE = picture(size=(48, 40))
PNG, PIXELS = file_of(IMAGE), np.asarray(IMAGE)
GREY = np.asarray(IMAGE.convert("L"))
HOLE = np.arange(48) < 20  # the columns that are transparent


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    return file_of(IMAGE.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def with_hole(values):
    alpha = np.broadcast_to(np.where(HOLE, 0, 255), GREY.shape)
    return Image.fromarray(np.dstack([values, alpha]).astype(np.uint8))


def palette_with_hole():
    image = IMAGE.quantize(255, dither=Image.Dither.NONE)
    image.putpalette([*image.getpalette(), *[0] * 768][:768])
    image.paste(255, (0, 0, 20, 40))
    return image


def on_white(values):
    return np.where(HOLE[:, None], 255, np.atleast_3d(values))


EXACT = {"quality": 100, "subsampling": 0}
# name: the file, what a viewer shows, and the loss of its compression
FILES = {
    "png": (PNG, PIXELS, 0),
    "jpeg": (file_of(IMAGE, "JPEG", **EXACT), PIXELS, 4),
    "progressive": (file_of(IMAGE, "JPEG", progressive=True, **EXACT), PIXELS, 4),
    "two pictures in one": (
        file_of(IMAGE, "MPO", save_all=True, append_images=[picture(5)], **EXACT),
        PIXELS,
        4,
    ),
    "webp": (file_of(IMAGE, "WEBP", lossless=True), PIXELS, 0),
    "animated gif": (file_of(IMAGE, "GIF", save_all=True, append_images=[picture(5)]), PIXELS, 0),
    "alpha": (file_of(with_hole(PIXELS)), on_white(PIXELS), 0),
    "webp alpha": (file_of(with_hole(PIXELS), "WEBP", lossless=True), on_white(PIXELS), 0),
    "grey alpha": (file_of(with_hole(GREY)), on_white(GREY), 0),
    "palette alpha": (file_of(palette_with_hole(), transparency=255), on_white(PIXELS), 0),
    "gif alpha": (file_of(palette_with_hole(), "GIF", transparency=255), on_white(PIXELS), 0),
    "grey": (file_of(Image.fromarray(GREY)), GREY, 0),
    "one bit": (file_of(Image.fromarray(GREY > 128)), 255 * (GREY > 128), 0),
    "16-bit": (file_of(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY, 0),
    "cmyk": (file_of(IMAGE.convert("CMYK"), "JPEG", **EXACT), PIXELS, 4),
    "turned jpeg": (turned("JPEG", **EXACT), PIXELS, 4),
    "turned png": (turned("PNG"), PIXELS, 0),
    "turned webp": (turned("WEBP", lossless=True), PIXELS, 0),
    "damaged exif": (file_of(IMAGE, exif=b"Exif\0\0nonsense"), PIXELS, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_a_picture_is_read_as_a_viewer_shows_it(name):
    data, expected, loss = FILES[name]
    decoded = np.asarray(Picture(data, "it", Settings("m")).decode())
    assert decoded.shape == PIXELS.shape
    assert np.abs(decoded.astype(int) - np.atleast_3d(expected)).max() <= loss


@pytest.fixture(scope="module")
def seer(vision_zoo):
    limits = {"max_images": 5, "max_image_bytes": "20KiB"}
    with make_engine(vision_zoo("idefics3"), **limits) as engine:
        yield engine


def ask(engine, *chunks):
    sampling = {"max_tokens": 3, "temperature": 0, "logprobs": 0}
    ((answer,),) = engine.generate([Request(chunks=chunks, sampling=sampling)])
    return answer.token_ids, answer.token_logprobs


def test_the_bytes_decide_and_base64_may_be_spelt_any_way(seer):
    expected = ask(seer, Chunk("fox"), Chunk(PNG, "image/png"))
    text = Chunk(base64.b64encode(b"fox"), "Text/Plain; charset=UTF-8; base64")
    for chunk in [
        Chunk(PNG, "image/jpeg"),
        Chunk(FILES["turned webp"][0], "application/octet-stream"),
        Chunk(base64.encodebytes(PNG).decode(), "image/png;base64"),
        Chunk(base64.urlsafe_b64encode(PNG).rstrip(b"="), "IMAGE/PNG; BASE64"),
    ]:
        assert ask(seer, text, chunk) == expected


@pytest.mark.parametrize("family", ["idefics3", "llava", "llava_next"])
def test_the_smallest_and_thinnest_pictures(vision_zoo, family):
    tiny, images = vision_zoo(family), [picture(0, s) for s in [(1, 1), (3, 3), (200, 1), (3, 40)]]
    with make_engine(tiny) as engine:
        for image, (answer,) in zip(
            images, engine.generate(show([x]) for x in images), strict=True
        ):
            tiny.judge.check_parts(None, [image], answer)


def claiming(width, height):
    """A PNG whose header has that size. Decoding it would fail in another way."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def chat(*parts, role="user"):
    return Request(messages=[{"role": role, "content": list(parts)}])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (show(["a", b"%PDF-1.7"]), r"chunks\[1\] is not a PNG, JPEG, WebP or GIF"),
        (show([b""]), "is not a PNG"),
        (show([file_of(IMAGE, "BMP")]), "is not a PNG"),
        (show([base64.b64encode(PNG)]), "end its type with ;base64"),
        (show([PNG[:-60]]), r"chunks\[0\] is cut off or damaged"),
        (show([claiming(9000, 9000)]), r"9000 x 9000 pixels.*max_image_pixels"),
        (show([claiming(60000, 60000)]), "too many pixels"),
        (show([claiming(1, 50000)]), "at most 200 times the other"),
        (show([PNG + bytes(30000)]), r"the limit is 20 KiB \(max_image_bytes\)"),
        (show([PNG] * 6), "has 6 images, and the limit is 5"),
        (show([PNG] * 5), "context"),
        (show(["see <image>", PNG]), r"chunks\[0\] has the image placeholder <image>"),
        (show(["see <ima", "ge>"]), "placeholder <image>"),
        (Request(text="<image>"), "placeholder <image>"),
        (show([]), "empty"),
        (show(["", ""]), "empty"),
        (Request(chunks=[Chunk("!!!", "image/png;base64")]), "not valid base64"),
        (Request(chunks=[Chunk(PNG)]), "not valid UTF-8"),
        (Request(chunks=[Chunk(b"a", "text/plain;charset=latin-1")]), "send text as UTF-8"),
        (Request(chunks=[Chunk("a", "text")]), "has the type 'text'"),
        (Request(chunks=["a"]), "must be a Chunk"),
        (chat({"type": "text", "text": "<image>"}), r"messages\[0\] has the image placeholder"),
        (chat(image_part(IMAGE), role="system"), "1 images, and the chat template wrote 0"),
        (chat({"type": "image_url", "image_url": "http://127.0.0.1:1/a.png"}), "fetches no URL"),
        (chat({"type": "image", "path": __file__}), "opens no path"),
        (chat({"type": "image", "image": f"file://{__file__}"}), "needs a data URL"),
        (chat({"type": "video"}), "type 'video'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_nothing_is_encoded(seer, bad, message):
    before = seer.info()["images_encoded"]
    with pytest.raises(InvalidArgumentError, match=message):
        seer.generate([bad])
    assert seer.info()["images_encoded"] == before


def test_the_placeholders_id_is_refused_too(seer, vision_zoo):
    token = vision_zoo("idefics3").processor.image_token_id
    with pytest.raises(InvalidArgumentError, match=f"token {token}. with no image"):
        seer.generate([Request(input_ids=[5, token])])


def test_a_text_only_model_takes_one_text_chunk_and_skips_the_rest(engine, caplog):
    with caplog.at_level(logging.DEBUG, "loraplex"):
        tokens = engine.tokenize(show([b"no image at all", "the fox", IMAGE]))
    assert tokens == engine.tokenize(Request(text="the fox"))
    assert [r.levelname for r in caplog.records if "skipping chunks" in r.message] == ["DEBUG"] * 2
    for parts, count in (([IMAGE], 0), (["a", IMAGE, "b"], 2), ([], 0)):
        with pytest.raises(InvalidArgumentError, match=f"exactly one text chunk, not {count}"):
            engine.generate([show(parts)])
    with pytest.raises(InvalidArgumentError, match="takes no images"):
        engine.generate([chat(image_part(IMAGE))])
