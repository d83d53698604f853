"""Each of PEFT's options equals PEFT, alone and in combination, beside other adapters."""

import pytest
import torch

from loraplex import InvalidArgumentError
from tests.support.engines import DEVICE, check_staggered, greedy, make_engine
from tests.support.judge import TOLERANCE
from tests.support.tiny import VOCAB, random_prompt, save_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

INVOCATION = [11, 12, 13]
GROWN = {"vocab": VOCAB + 2}
NORMS = ["norm", "input_layernorm", "post_attention_layernorm"]
LINEAR = {"target_modules": "all-linear"}
ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
TIED = {"ensure_weight_tying": True}


def shift_embedding(model):
    model.get_input_embeddings().weight.mul_(0.5).add_(0.02)


# name: LoraConfig's arguments, and save_adapter's
VARIANTS = {
    "rslora": (LINEAR | {"r": 16, "lora_alpha": 16, "use_rslora": True}, {}),
    "patterns": (
        LINEAR
        | {
            "rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\..*": 20},
            "alpha_pattern": {"v_proj": 30, "^model.layers.0.mlp.up_proj": 1.5},
            "use_rslora": True,
        },
        {},
    ),
    "first-layer": ({"layers_to_transform": 0}, {}),
    "last-layer": ({"layers_to_transform": [1], "layers_pattern": "layers"}, {}),
    "regex": ({"target_modules": r".*\.1\.(self_attn\.[kv]|mlp\.gate)_proj"}, {}),
    "dotted": ({"target_modules": ["mlp.gate_proj", "model.layers.0.self_attn.o_proj"]}, {}),
    "excluded": (LINEAR | {"exclude_modules": ["k_proj", "1.mlp.up_proj"]}, {}),
    "dora": (LINEAR | {"use_dora": True, "r": 20}, {}),
    "dora-bf16": ({"use_dora": True, "use_rslora": True}, {"dtype": torch.bfloat16}),
    "lora-bias": (LINEAR | {"lora_bias": True, "r": 16}, {}),
    "bias-all": ({"bias": "all"}, {}),
    "bias-lora-only": ({"bias": "lora_only", "lora_bias": True}, {}),
    "dora-bias": ({"bias": "all", "use_dora": True}, {}),
    "embedding": ({"target_modules": ["embed_tokens"]}, {}),
    "head": ({"target_modules": ["lm_head"], "r": 20}, {}),
    "ends": (ENDS, {}),
    "ends-dora": (ENDS | {"use_dora": True}, {}),
    "ends-tied": ({"target_modules": ["embed_tokens", "q_proj"]} | TIED, {}),
    "ends-without-copy": (ENDS, {"save_embedding_layers": False}),
    "ends-grown": (ENDS, GROWN),
    "altered-copy": ({"target_modules": ["embed_tokens"]}, {"alter": shift_embedding}),
    "ends-tied-regex": ({"target_modules": r".*\.(embed_tokens|q_proj)"} | TIED, {}),
    "saved-embedding": ({"modules_to_save": ["embed_tokens"]}, {}),
    "saved-head": ({"modules_to_save": ["lm_head"]}, {"dtype": torch.float16}),
    "saved-tied": ({"modules_to_save": ["embed_tokens", "lm_head"]} | TIED, {}),
    "saved-grown": ({"modules_to_save": ["embed_tokens", "lm_head"]}, GROWN),
    "saved-shrunk": ({"modules_to_save": ["embed_tokens", "lm_head"]}, {"vocab": VOCAB - 4}),
    "saved-head-grown": ({"modules_to_save": ["lm_head"]}, GROWN),
    "resized-only": ({}, GROWN),
    "saved-norms": ({"modules_to_save": [*NORMS, "k_norm"]}, {}),
    "tokens": ({"trainable_token_indices": [12, 5, 200]}, {}),
    "tokens-apart": ({"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 7]}}, {}),
    "tokens-grown": ({"trainable_token_indices": [VOCAB + 1, VOCAB]}, GROWN),
    "alora": (LINEAR | {"alora_invocation_tokens": INVOCATION}, {}),
    "alora-and-more": (
        {
            "target_modules": ["q_proj", "down_proj", "lm_head"],
            "alora_invocation_tokens": INVOCATION,
            "lora_bias": True,
            "modules_to_save": ["input_layernorm"],
        },
        {},
    ),
    "everything": (
        LINEAR
        | {
            "use_dora": True,
            "use_rslora": True,
            "rank_pattern": {"down_proj": 17},
            "modules_to_save": ["embed_tokens", "lm_head", *NORMS, "q_norm"],
        },
        GROWN,
    ),
}
FUSED = {
    "gpt2": {
        "default": ({}, {}),
        "dora": (LINEAR | {"use_dora": True}, {}),
        "biases": (LINEAR | {"bias": "all", "lora_bias": True}, {}),
        "saved": ({"modules_to_save": ["ln_f", "ln_1", "wte"], "bias": "all"}, {}),
        "untied-lora": ({"target_modules": ["wte", "c_attn"]} | TIED, {}),
        "untied-saved": ({"modules_to_save": ["wte"]} | TIED, {}),
        "tokens": ({"trainable_token_indices": {"wte": [5, 7], "lm_head": [5, 7]}}, {}),
        "ends": ({"target_modules": ["wte", "lm_head", "c_fc"]}, {}),
    },
    "phi3": {
        "dora": (LINEAR | {"use_dora": True, "rank_pattern": {"qkv_proj": 18}}, {}),
        "lora-bias": (LINEAR | {"lora_bias": True}, {}),
    },
}
GEMMA = ["everything", "ends", "ends-dora", "tokens", "saved-norms"]
CASES = {
    "llama": VARIANTS,  # untied, with biases
    "qwen2": VARIANTS,  # tied
    "gemma3": {name: VARIANTS[name] for name in GEMMA},
    "gemma2": {"ends": VARIANTS["ends"]},
    **FUSED,
}
# The invocation comes twice, and 5, 7 and 12 are trained tokens.
PROMPT = [5, *INVOCATION, *range(40, 55), 7, *INVOCATION, 200, 5]


@pytest.fixture(scope="module")
def variants(zoo, tmp_path_factory):
    made = {}

    def get(family, names):
        if family not in made:
            made[family] = zoo[family].copy(tmp_path_factory.mktemp(family))
        tiny = made[family]
        for name in names:
            options, saving = CASES[family][name]
            if not (tiny.adapters / name).exists():
                save_adapter(tiny.adapters / name, tiny.model, options, **saving)
            if "vocab" in saving:
                tiny.judge.vocab_sizes[name] = saving["vocab"]
        return tiny

    return get


def request_for(tiny, name, tokens):
    last = tiny.judge.vocab_sizes.get(name, VOCAB) - 1
    return greedy([*PROMPT, last], name, tokens, prompt_logprobs=3)


def check_prompt_scores(tiny, request, output):
    """Covers the head at every position, for more tokens than the chosen ones."""
    rows = tiny.judge.logprobs(request.adapter, request.input_ids)
    for entry, row in zip(output.prompt_logprobs[1:], rows, strict=False):
        assert all(abs(entry[t]["logprob"] - row[t]) <= TOLERANCE for t in entry), request.adapter


def check_together(engine, tiny, names, tokens):
    requests = [request_for(tiny, name, tokens) for name in names]
    for request, (output,) in zip(requests, engine.generate(requests), strict=True):
        tiny.judge.check(request.adapter, request.input_ids, output)
        check_prompt_scores(tiny, request, output)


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
        assert engine.info()["most_adapters_in_a_step"] > len(CASES[family]) // 2


def test_variants_under_eviction_and_preemption(variants):
    tiny = variants("llama", VARIANTS)
    with make_engine(tiny, memory="520KiB", host_cache="1MiB", max_batch_tokens=20) as engine:
        check_together(engine, tiny, [*VARIANTS, *VARIANTS], 100)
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


MIXES = [
    "full:0.7+q-v:0.3",
    "wide:-1.5",
    "lora-bias:0.5+patterns:0.25+team/mlp:2",
    "head:0.5+embedding:1.5+ends:-0.5",
    "full:0.25+full:0.5",
    "full:0",
]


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
