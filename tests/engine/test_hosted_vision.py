"""Pictures on hosted models equal PEFT, with each model's own positions and attention."""

import functools
import shutil

import pytest

from loraplex import InvalidArgumentError, Request
from loraplex.models.hosted import packed
from tests.support.engines import GREEDY, greedy, make_engine, run_staggered
from tests.support.hosted_vision import FAMILIES, save_vision_twin
from tests.support.tiny import Tiny
from tests.support.twins import save_twin_adapter
from tests.support.vision import image_part, picture, show

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

WIDE, TALL = picture(1, (60, 33)), picture(2, (31, 52))
PROMPTS = {
    "all": ["the quick brown fox\n", WIDE, "and", TALL, "jumps over the lazy dog"],
    None: [TALL, WIDE],
    "text": ["the quick brown fox\n", WIDE, "follow it home"],
    "some": ["no picture"],
}


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return functools.cache(lambda name: save_vision_twin(tmp_path_factory.mktemp("vlm"), name))


def check_prompts(tiny, prompts=PROMPTS, **settings):
    """A step's budget is smaller than a picture. The judge cannot take a sampled placeholder."""
    banned = {"logit_bias": dict.fromkeys(range(325, 333), -100)}
    requests = [show(parts, name, 4, **banned) for name, parts in prompts.items()]
    with make_engine(tiny, max_batch_tokens=16, memory="64MiB", **settings) as engine:
        for _ in range(2):  # the second time from the caches
            for (name, parts), update in zip(
                prompts.items(), run_staggered(engine, requests), strict=True
            ):
                assert update.error is None
                tiny.judge.check_parts(name, parts, update.outputs[0])
        return engine.info()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(twin, name):
    assert check_prompts(twin(name))["takes_images"]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_by_sequence(twin, name, monkeypatch):
    monkeypatch.setattr(packed, "survey", lambda *_: 1 / 0)
    assert "by sequence" in check_prompts(twin(name))["model_impl"]


@pytest.mark.usefixtures("forked_ranks")
def test_on_two_ranks_with_drafts_and_a_lora_on_the_patch_convolution(twin):
    tiny = twin("qwen2_5_vl")
    save_twin_adapter(tiny, "convolution", target_modules=["proj", "v_proj"])
    prompts = {"convolution": PROMPTS["all"], None: PROMPTS["text"]}
    check_prompts(tiny, prompts, tensor_parallel=2, draft_tokens=3)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_messages_give_the_processors_own_tokens(twin, name):
    tiny, content = twin(name), [image_part(WIDE), {"type": "text", "text": "the fox"}]
    request = Request(messages=[{"role": "user", "content": content}], sampling=GREEDY)
    expected = tiny.judge.inputs(["user:\n", WIDE, "the fox<end>assistant:"])["input_ids"]
    with make_engine(tiny, memory="64MiB") as engine:
        assert engine.tokenize(request) == expected[0].tolist()
        row_id = tiny.judge.model(None).config.image_token_id
        with pytest.raises(InvalidArgumentError, match="with no image"):
            engine.generate([greedy([5, row_id])])


def test_without_a_processor_a_placeholder_is_read_as_the_model_reads_it(twin, tmp_path):
    tiny = twin("gemma4")
    ignored = shutil.ignore_patterns("*processor_config.json")
    model = shutil.copytree(tiny.model, tmp_path / "model", ignore=ignored)
    prompt = [5, 6, tiny.judge.model(None).config.image_token_id, 7]
    with make_engine(Tiny(model, tiny.adapters), memory="64MiB") as engine:
        tiny.judge.check("all", prompt, engine.generate([greedy(prompt, "all")])[0][0])
        with pytest.raises(InvalidArgumentError, match="lacks its processor"):
            engine.generate([show([WIDE, "what?"])])
