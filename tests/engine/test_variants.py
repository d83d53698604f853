"""Each of PEFT's options equals PEFT, alone and in combination, beside other adapters."""

import pytest

from loraplex import InvalidArgumentError
from tests.support.engines import DEVICE, check_staggered, greedy, make_engine
from tests.support.tiny import VOCAB, random_prompt
from tests.support.variants import CASES, MIXES, VARIANTS, check_as_they_load, check_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.mark.parametrize(("family", "name"), [(f, name) for f in CASES for name in CASES[f]])
def test_each_variant_beside_a_plain_adapter_and_the_base(variants, family, name):
    tiny = variants(family, [name])
    with make_engine(tiny, max_batch_tokens=16) as engine:
        check_together(engine, tiny, ["full", name, None], 6)


@pytest.mark.parametrize("family", CASES)
def test_all_variants_in_one_batch(variants, family):
    tiny = variants(family, CASES[family])
    with make_engine(tiny, memory="32MiB") as engine:
        check_together(engine, tiny, [*CASES[family], None], 40)
        assert engine.info()["most_adapters_in_a_step"] == len(CASES[family])


@pytest.mark.slow
def test_variants_under_eviction_and_preemption(variants):
    tiny = variants("llama", VARIANTS)
    with make_engine(tiny, memory="520KiB", host_cache="1MiB", max_batch_tokens=20) as engine:
        check_as_they_load(engine, tiny, [*VARIANTS, *VARIANTS], 100)
        assert engine.info()["preemptions"] > 0


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize(
    ("family", "names"), [("gemma3", ["saved-norms", "ends-dora"]), ("gpt2", ["biases"])]
)
def test_the_whole_engine_on_the_other_back_ends(variants, kernels, family, names):
    tiny = variants(family, names)
    with make_engine(tiny, kernels=kernels) as engine:
        check_together(engine, tiny, [*names, "q-v", None], 8 if DEVICE == "cuda" else 2)
        assert engine.info()["kernels"] == kernels


def test_three_head_adapters_whose_prompts_straddle_steps(variants):
    names = ["head", "ends", "saved-head"]
    tiny = variants("qwen2", names)
    requests = [greedy(random_prompt(n), name) for n, name in zip((3, 17, 40), names, strict=True)]
    with make_engine(tiny, max_batch_tokens=16) as engine:
        check_staggered(engine, tiny.judge, requests, gap=0)


def test_an_activated_lora_that_is_never_invoked_is_the_base_model(variants):
    tiny = variants("llama", ["alora"])
    with make_engine(tiny) as engine:
        ((output,),) = engine.generate([greedy([11, 12, 40, 13], "alora")])
    tiny.judge.check(None, [11, 12, 40, 13], output)


def test_a_copy_that_equals_the_base_takes_no_room(variants):
    tiny, sizes = variants("llama", ["ends", "ends-without-copy", "ends-grown"]), []
    for name in ["ends", "ends-without-copy", "ends-grown"]:
        with make_engine(tiny) as engine:
            engine.generate([greedy([5], name, 1)])
            sizes.append(engine.info()["adapter_pages"] * engine.info()["page_bytes"])
    assert sizes[0] == sizes[1] <= sizes[2] - 2 * VOCAB * 72 * 4 + 6144


def test_added_tokens_exist_only_for_their_adapter(variants):
    tiny = variants("llama", ["saved-grown"])
    with make_engine(tiny) as engine:
        ((output,),) = engine.generate([greedy([5], "saved-grown", logit_bias={VOCAB + 1: 100})])
        assert output.token_ids == [VOCAB + 1] * 8
        with pytest.raises(InvalidArgumentError, match="outside the vocabulary of adapter 'full'"):
            engine.generate([greedy([VOCAB], "full")])


def test_mixes_are_the_sum_of_the_scaled_deltas(variants):
    tiny = variants("llama", ["lora-bias", "patterns", "head", "embedding", "ends"])
    with make_engine(tiny, max_batch_tokens=40) as engine:
        check_together(engine, tiny, [*MIXES, "full", None], 10)
        pages = engine.info()["adapter_pages"]
        spellings = [
            "full:.7+q-v:3e-1",
            "q-v : +0.3 + full:0.7",
            "full:0.6+q-v:0.3",
            "full:1",
            "full",
        ]
        digests = [o.adapter_digest for (o,) in engine.generate(greedy([5], s) for s in spellings)]
        assert digests[0] == digests[1] != digests[2] != digests[3] == digests[4]
        assert engine.info()["adapter_pages"] == pages


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dora", "uses DoRA"),
        ("bias-all", "replaces biases"),
        ("saved-norms", "replaces norms"),
        ("saved-head", "replaces rows of lm_head"),
        ("altered-copy", "replaces rows of model.embed_tokens"),
        ("tokens", "replaces rows"),
        ("alora", "is an activated LoRA"),
    ],
)
def test_a_mix_with_no_meaning_is_refused(variants, name, cause):
    with make_engine(variants("llama", [name])) as engine:
        for mix in (f"full:1+{name}:1", f"{name}:0.5"):
            with pytest.raises(InvalidArgumentError, match=f"'{name}' cannot be .* it {cause}"):
                engine.generate([greedy([5], mix)])
