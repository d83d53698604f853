"""Vision-language models equal transformers and PEFT, beside text and other adapters."""

import copy
import json
import shutil
import threading

import pytest
import transformers

from loraplex import InvalidArgumentError, Request
from loraplex.multimodal.tower import Tower
from tests.support.engines import (
    GREEDY,
    HALF_DTYPES,
    greedy,
    make_engine,
    ready_on_submit,
    run_staggered,
    step_until,
)
from tests.support.folders import edit_json, edit_tensors, edit_weights
from tests.support.vision import (
    LINEAR,
    TEMPLATE,
    VISION_FAMILIES,
    TinyVision,
    VisionJudge,
    image_part,
    picture,
    show,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

A, B, TALL = picture(1), picture(2), picture(3, (20, 70))
PROMPTS = [["the ", A, " fox"], [B, TALL], ["only te", "xt"], [A, "and\n", B, A, "\n"]]


@pytest.fixture(scope="module")
def tiny(vision_zoo):
    return vision_zoo("idefics3")


def check_all(engine, tiny, cases, max_tokens=6):
    answers = engine.generate(show(parts, name, max_tokens) for parts, name in cases)
    for (parts, name), (answer,) in zip(cases, answers, strict=True):
        tiny.judge.check_parts(name, parts, answer)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("family", "ranks"), [*((f, 1) for f in VISION_FAMILIES), ("idefics3", 2), ("llava_next", 2)]
)
def test_each_family_with_chunks_that_end_inside_an_image(vision_zoo, family, ranks):
    tiny = vision_zoo(family)
    cases = [(parts, name) for parts in PROMPTS for name in (None, "all", "text")]
    with make_engine(tiny, max_batch_tokens=7, tensor_parallel=ranks) as engine:
        check_all(engine, tiny, cases)
        with ready_on_submit(engine):
            check_all(engine, tiny, [([A], name) for name in ("all", "text", None)], 30)
        assert engine.info()["most_adapters_in_a_step"] == 2


def test_a_preempted_request_comes_back_right_with_no_cache(vision_zoo):
    tiny = vision_zoo("llava")
    cases = [([picture(seed), "fox"], "all" if seed % 2 else None) for seed in range(6)]
    with make_engine(tiny, memory="200KiB", image_cache="1MiB", max_batch_tokens=9) as engine:
        with ready_on_submit(engine):
            check_all(engine, tiny, cases, 200)
        assert engine.info()["preemptions"] > 0
    with make_engine(tiny, image_cache="1") as engine:
        check_all(engine, tiny, cases)
        assert engine.info()["image_cache_bytes"] == 0


VARIANTS = {
    "dora": LINEAR | {"use_dora": True, "use_rslora": True, "rank_pattern": {"fc1": 3}},
    "biases": LINEAR | {"bias": "all", "lora_bias": True},
    "by-name": {"target_modules": ["q_proj", "fc2"], "layers_to_transform": [1]},
    "tower-only": {"target_modules": ["fc1", "out_proj"]},
    "ends": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
}
SAVED = {"idefics3": ["connector", "post_layernorm"], "llava_next": ["multi_modal_projector"]}


@pytest.mark.parametrize("family", SAVED)
@pytest.mark.slow
def test_variants_and_mixes_reach_the_tower(vision_zoo, family):
    tiny = vision_zoo(family)
    whole = {"target_modules": ["down_proj"], "modules_to_save": ["vision_model", "vision_tower"]}
    saved = {"target_modules": ["k_proj"], "modules_to_save": SAVED[family]}
    own = {"saved": saved, "whole": whole, "conv": {"target_modules": ["patch_embedding"]}}
    names = [tiny.add(*item) for item in (VARIANTS | own).items()]
    names += ["all:0.5+tower-only:-1+text:1", "all:0.5", None]
    with make_engine(tiny) as engine:
        check_all(engine, tiny, [([A, "fox"], name) for name in names])
        with pytest.raises(InvalidArgumentError, match="replaces weights of the vision tower"):
            engine.generate([show([A], "saved:0.5")])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("table", {"target_modules": ["position_embedding"]}, "only linear modules"),
        ("alora", LINEAR | {"alora_invocation_tokens": [5]}, "no tokens to activate"),
    ],
)
def test_what_the_tower_cannot_take_is_refused(tiny, engine, name, options, cause):
    with pytest.raises(InvalidArgumentError, match=f"'{name}' is refused: .*{cause}"):
        engine.generate([show([A], tiny.add(name, options))])


def test_faults_in_the_towers_tensors_are_refused(tiny, engine):
    def key_of(tensors):
        return min(key for key in tensors if "fc1.lora_B" in key)

    faults = {
        "NaN or infinity": lambda tensors: tensors[key_of(tensors)].fill_(float("nan")),
        "missing from its weights": lambda tensors: tensors.pop(key_of(tensors)),
    }
    for index, (cause, change) in enumerate(faults.items()):
        edit_weights(shutil.copytree(tiny.adapters / "all", tiny.adapters / f"bad{index}"), change)
        with pytest.raises(InvalidArgumentError, match=cause):
            engine.generate([show([A], f"bad{index}")])


def rename(tensors, *pairs):
    for key in list(tensors):
        new = key
        for old, replacement in pairs:
            new = new.replace(old, replacement)
        tensors[new] = tensors.pop(key)


def test_llava_as_transformers_4_saved_it(vision_zoo, tmp_path):
    tiny = vision_zoo("llava")
    old = TinyVision(*(shutil.copytree(x, tmp_path / x.name) for x in (tiny.model, tiny.adapters)))
    tower = [("tower.vision_model.", "tower."), ("vision_tower.", "vision_tower.vision_model.")]
    edit_tensors(old.model / "model.safetensors", lambda tensors: rename(tensors, *tower))
    layers = ("model.model.language_model.", "model.language_model.model.")
    edit_weights(old.adapters / "all", lambda tensors: rename(tensors, *tower, layers))
    (old.model / "processor_config.json").unlink()
    (old.model / "chat_template.jinja").rename(old.model / "unused")
    (old.model / "chat_template.json").write_text("{}")
    edit_json(old.model / "chat_template.json", chat_template=TEMPLATE)
    tiny.processor.image_processor.save_pretrained(old.model)
    with make_engine(old) as engine:
        check_all(engine, tiny, [([A, "fox"], "all")])
        chat = Request(messages=[{"role": "user", "content": [image_part(A)]}])
        assert engine.tokenize(chat) == engine.tokenize(show(["user:", A, "<end>assistant:"]))


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_messages_equal_the_processors_chat_template(vision_zoo, family):
    tiny, question = vision_zoo(family), {"type": "text", "text": "the fox?"}
    other_spelling = {"type": "image", "url": image_part(B)["image_url"]["url"]}
    turns = [
        ("user", [image_part(A), question]),
        ("assistant", [{"type": "text", "text": "dog"}]),
        ("user", [question, other_spelling]),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    inputs = tiny.processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    messages[1]["content"] = "dog"  # which this template, like LLaVA's, would drop
    request = Request(messages=messages, adapter="all", sampling=GREEDY | {"max_tokens": 5})
    with make_engine(tiny) as engine:
        tiny.judge.check_inputs("all", inputs, engine.generate([request])[0][0])
        assert engine.tokenize(request) == inputs["input_ids"][0].tolist()


def test_a_template_for_text_gets_the_placeholder_inline(tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ 'user:' + messages[0].content }}")
    content = [image_part(A), {"type": "text", "text": "fox"}]
    with make_engine(tiny, chat_template=tmp_path / "chat.jinja") as engine:
        token_ids = engine.tokenize(Request(messages=[{"role": "user", "content": content}]))
        assert token_ids == engine.tokenize(show(["user:", A, "\nfox"]))


def test_an_adapters_own_processor(tiny, engine):
    own = copy.deepcopy(tiny.processor)
    for name, splits in (("copied", True), ("unsplit", False)):
        own.image_processor.do_image_splitting = splits
        own.save_pretrained(shutil.copytree(tiny.adapters / "text", tiny.adapters / name))
    image, before = picture(99), engine.info()["images_encoded"]
    check_all(engine, tiny, [([image], None), ([image], "copied")])
    assert engine.info()["images_encoded"] == before + 1
    ((answer,),) = engine.generate([show([image], "unsplit")])
    VisionJudge(tiny.model, tiny.adapters, own).check_parts("unsplit", [image], answer)


def test_what_trainers_leave_in_an_adapters_tokenizer(tiny, tmp_path):
    own = TinyVision(*(shutil.copytree(x, tmp_path / x.name) for x in (tiny.model, tiny.adapters)))
    # The processor has its template in the old file, and the tokenizer has another.
    (own.model / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (own.model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    transformers.AutoTokenizer.from_pretrained(own.model).save_pretrained(own.adapters / "all")
    tokenizer = transformers.AutoTokenizer.from_pretrained(own.model)
    tokenizer.add_tokens(["<row_1_col_1>"], special_tokens=True)
    tokenizer("fox", truncation=True, max_length=10)
    tokenizer.save_pretrained(own.adapters / "text")

    chat = [{"role": "user", "content": [{"type": "text", "text": "fox"}, image_part(A)]}]
    with make_engine(own) as engine:
        base, saved = (engine.tokenize(Request(messages=chat, adapter=a)) for a in (None, "all"))
        assert saved == base
        cold = engine.tokenize(show([A], "text"))
        ((cached,),) = engine.generate([show([A])])
        assert engine.tokenize(show([A], "text")) == cold
        assert 10 < len(cold) < cached.num_input_tokens


def test_the_cache_goes_by_content_and_adapter_and_is_bounded(tiny, tmp_path, settle):
    live = TinyVision(tiny.model, shutil.copytree(tiny.adapters, tmp_path / "a"), tiny.processor)
    each = 5 * 4 * 72 * 4  # crops, rows, hidden size, bytes
    with make_engine(live, image_cache=3 * each) as engine:

        def encodes(parts, name=None, judged_as=None):
            before = engine.info()["images_encoded"]
            ((answer,),) = engine.generate([show(parts, name)])
            tiny.judge.check_parts(judged_as or name, parts, answer)
            assert engine.info()["image_cache_bytes"] <= 3 * each
            return engine.info()["images_encoded"] - before

        assert [encodes([A, A]), encodes(["x", A]), encodes([A], "text")] == [1, 0, 0]
        assert [encodes([B]), encodes([A], "all"), encodes([A], "all")] == [1, 1, 0]
        assert [encodes([B]), encodes([picture(7)]), encodes([B]), encodes([A])] == [0, 1, 0, 1]
        shutil.rmtree(live.adapters / "all")
        shutil.copytree(tiny.adapters / tiny.add("other", LINEAR), live.adapters / "all")
        settle()
        assert encodes([A], "all", "other") == 1


@pytest.fixture
def stalled(monkeypatch):
    """The tower waits inside its first layer until `go` is set."""
    began, go, ended, real = threading.Event(), threading.Event(), [], Tower.encode

    def encode(self, pixels, terms, between_layers):
        def stall():
            began.set()
            assert go.wait(60)
            between_layers()

        try:
            return real(self, pixels, terms, stall)
        except Exception as error:
            ended.append(error)
            raise

    monkeypatch.setattr(Tower, "encode", encode)
    yield began, go, ended
    go.set()


def test_others_move_while_an_image_is_encoded_and_a_cancel_stops_it(tiny, request):
    with make_engine(tiny) as engine:
        engine.generate([show([B])])
        began, go, ended = request.getfixturevalue("stalled")
        slow = [show([picture(seed)], "all") for seed in (11, 12, 13)]
        for each in slow:
            engine.submit(each)
        assert began.wait(60)
        text, cached, bad = run_staggered(engine, [greedy([5], "all"), show([B]), show([b"x"])])
        tiny.judge.check("all", [5], text.outputs[0])
        tiny.judge.check_parts(None, [B], cached.outputs[0])
        assert "is not a PNG" in str(bad.error)

        for each in slow:
            engine.abort(each)
        engine.step(0)
        go.set()
        step_until(engine, lambda _: ended)
        check_all(engine, tiny, [([A], None)])  # nothing of the adapter is left on the tower
        assert engine.info()["images_encoded"] == 2


def test_encoding_does_not_run_far_ahead_of_the_engine(tiny):
    with make_engine(tiny, image_cache="1KiB", threads=16, kernels="reference") as engine:
        for seed in range(8):
            engine.submit(show([picture(seed)], None, 10))
        step_until(engine, lambda updates: updates)
        assert engine.info()["images_encoded"] <= 2
        step_until(engine, lambda updates: len(updates) == 7)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_stays_close(vision_zoo, dtype):
    tiny = vision_zoo("llava")
    with make_engine(tiny, dtype=dtype) as engine:
        ((answer,),) = engine.generate([show([A, "fox"], "all", 40)])
    inputs = tiny.judge.inputs([A, "fox"])
    prompt, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"]
    exact, _ = tiny.judge.score("all", prompt, answer.token_ids, pixel_values=pixels)
    half = VisionJudge(tiny.model, tiny.adapters, tiny.processor, dtype)
    theirs, _ = half.score("all", prompt, answer.token_ids, pixel_values=pixels)
    ours = exact.new_tensor(answer.token_logprobs)
    assert (ours - exact).abs().mean() <= 2 * (theirs - exact).abs().mean()


def test_a_crop_that_the_model_takes_for_padding_is_refused(tiny, tmp_path):
    shutil.copytree(tiny.model, model := tmp_path / "model")
    settings = json.loads((model / "processor_config.json").read_text())["image_processor"]
    edit_json(model / "processor_config.json", image_processor=settings | {"do_normalize": False})
    half_black = picture(4, (64, 64))
    half_black.paste(0, (0, 0, 48, 64))
    with make_engine(TinyVision(model, tiny.adapters, tiny.processor)) as engine:
        with pytest.raises(InvalidArgumentError, match="placeholders, and the vision tower"):
            engine.generate([show([half_black], None, 1)])
        assert len(engine.generate([show([A], None, 3)])[0][0].token_ids) == 3
