"""Images through the real server: the tensors, the client, the command, and SmolVLM."""

import base64
import io
from pathlib import Path

import httpx
import pytest
import transformers
from PIL import Image

from loraplex.launch.cli import main
from loraplex.loading.download import locate_model
from loraplex_client import InvalidArgumentError
from tests.support.engines import GREEDY
from tests.support.folders import edit_json
from tests.support.server import Server
from tests.support.vision import LINEAR, TinyVision, file_of, picture, save_vision_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

A, B = picture(1), picture(2)
SHORT = GREEDY | {"max_tokens": 5}


@pytest.fixture(scope="module")
def seer(vision_zoo):
    tiny = vision_zoo("llava_next")
    with Server.serve(tiny, "--tensor-parallel", "2", "--max-batch-tokens", "20") as server:
        yield tiny, server


def test_the_client_takes_bytes_paths_and_pillow_images(seer, scheme, tmp_path):
    tiny, server = seer
    exif = Image.Exif()
    exif[0x0112] = 3
    upside_down = file_of(A.rotate(180), exif=exif)
    (tmp_path / "a.png").write_bytes(upside_down)
    forms = [
        upside_down,
        tmp_path / "a.png",
        Image.open(io.BytesIO(upside_down)),
        A.convert("CMYK"),
    ]
    with server.client(scheme) as client:
        for form in forms:
            answer = client.generate(["é ", form, " fox", B], "all", **SHORT)
            tiny.judge.check_parts("all", ["é ", A, " fox", B], answer)
            chat = [{"role": "user", "content": [{"type": "image", "image": form}]}]
            answer = client.generate(chat, **SHORT)
            tiny.judge.check_parts(None, ["user:", A, "<end>assistant:"], answer)
        assert client.count_tokens(chat) == answer.num_input_tokens
        assert client.tokenize([A, "x"]) == tiny.judge.inputs([A, "x"])["input_ids"][0].tolist()
        tiny.judge.check_parts(None, [A], client.generate([A], **SHORT))
        assert client.models()[0]["takes_images"]

        for prompt, message in [
            ([tmp_path / "absent.png"], "cannot read the image"),
            (["a", b"no image"], r"chunks\[1\] is not a PNG"),
            (A, "put it in a list"),
        ]:
            with pytest.raises(InvalidArgumentError, match=message):
                client.generate(prompt)


def test_a_large_file_arrives_whole(seer, scheme):
    tiny, server = seer
    with server.client(scheme) as client:
        tiny.judge.check_parts(
            None, [A], client.generate([file_of(A) + bytes(20 * 2**20)], **SHORT)
        )


def post(server, **body):
    url = f"{server.url('http')}/v2/models/loraplex/generate"
    body |= {"max_tokens": 3, "temperature": 0}
    return httpx.post(url, json=body, trust_env=False, timeout=60).json()


def test_one_warm_up_request_suits_every_model(seer, server):
    chunks = [base64.b64encode(file_of(A)).decode(), "the fox"]
    body = {"chunks": chunks, "chunk_types": ["image/png;base64", "text/plain"]}
    assert post(server, **body)["token_ids"] == post(server, text_input="the fox")["token_ids"]
    with seer[1].client() as client:
        expected = client.generate([A, "the fox"], max_tokens=3, temperature=0).token_ids
    assert post(seer[1], **body)["token_ids"] == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            {"chunks": ["a", "b"], "chunk_types": ["text/plain"]},
            "has 2 entries and chunk_types has 1",
        ),
        ({"chunks": ["a"]}, "go together"),
        ({"text_input": "a", "chunk_types": ["text/plain"]}, "go together"),
        ({"text_input": "a", "chunks": ["a"], "chunk_types": ["text/plain"]}, "exactly one of"),
        (
            {"chunks": ["a", "b"], "chunk_types": ["text/plain"] * 2},
            "exactly one text chunk, not 2",
        ),
    ],
)
def test_bad_lists_are_named(server, body, message):
    error = post(server, **body)["error"]
    assert error.startswith("INVALID_ARG: ")
    assert message in error


def test_the_generate_command(seer, server, tmp_path, capsys):
    A.save(tmp_path / "a.png")
    command = ["generate", "fox", "--image", str(tmp_path / "a.png"), "--temperature", "0"]
    command += ["--max-tokens", "9"]
    with seer[1].client() as client:
        for extra, parts in [([], ["user:", A, "fox<end>assistant:"]), (["--raw"], [A, "fox"])]:
            assert main([*command, *extra, "--url", seer[1].url()]) == 0
            expected = client.generate(parts, temperature=0, max_tokens=9).text
            assert capsys.readouterr().out == expected + "\n"
    assert main([*command, "--raw", "--url", server.url()]) == 1
    assert "takes no images" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_smolvlm(tmp_path, count):
    """With its pictures scaled to 512 pixels rather than 2,048, for 1 crop rather than 13."""
    (model := tmp_path / "model").mkdir()
    for file in locate_model("HuggingFaceTB/SmolVLM-256M-Instruct").glob("*.*"):
        if file.suffix == ".safetensors":
            (model / file.name).symlink_to(file)
        else:
            (model / file.name).write_bytes(file.read_bytes())
    edit_json(model / "preprocessor_config.json", size={"longest_edge": 512})
    save_vision_adapter(tmp_path / "adapters" / "all", model, LINEAR | {"lora_alpha": 2}, gain=0.2)
    processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
    tiny = TinyVision(model, Path(tmp_path, "adapters"), processor)
    red, blue = (Image.new("RGB", (300, 200), colour) for colour in ("red", "blue"))

    def chat(*images):
        question = {"type": "text", "text": "What colour is this? Answer in one word."}
        parts = [{"type": "image", "image": image} for image in images]
        return [{"role": "user", "content": [*parts, question]}]

    with Server.serve(tiny) as server, server.client() as grpc, server.client("http") as http:
        assert "red" in grpc.generate(chat(red), temperature=0).text.lower()
        assert "blue" in http.generate(chat(blue), temperature=0).text.lower()
        cases = [(name, chat(*[red, A][-count:])) for name in (None, "all")]
        answers = [
            [c.generate(m, name, cache_salt=f"{i} {id(c)}", **SHORT) for c in (grpc, http)]
            for i, (name, m) in enumerate(cases)
        ]
    for (name, messages), (first, second) in zip(cases, answers, strict=True):
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tiny.judge.check_inputs(name, inputs, first)
        assert second == first
