"""An adapter for each of PEFT's options, and the comparison of a batch of them with PEFT."""

import torch

from tests.support.engines import greedy, ready_on_submit
from tests.support.judge import TOLERANCE
from tests.support.tiny import VOCAB, save_adapter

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
MIXES = [
    "full:0.7+q-v:0.3",
    "wide:-1.5",
    "lora-bias:0.5+patterns:0.25+team/mlp:2",
    "head:0.5+embedding:1.5+ends:-0.5",
    "full:0.25+full:0.5",
    "full:0",
]


class Variants:
    """`variants(family, names)` is that family's model, with at least those adapters."""

    def __init__(self, zoo, root):
        self._zoo, self._root, self._made = zoo, root, {}

    def __call__(self, family, names):
        if family not in self._made:
            self._made[family] = self._zoo[family].copy(self._root / family)
        tiny = self._made[family]
        for name in names:
            options, saving = CASES[family][name]
            if not (tiny.adapters / name).exists():
                save_adapter(tiny.adapters / name, tiny.model, options, **saving)
            if "vocab" in saving:
                tiny.judge.vocab_sizes[name] = saving["vocab"]
        return tiny


def request_for(tiny, name, tokens):
    last = tiny.judge.vocab_sizes.get(name, VOCAB) - 1
    return greedy([*PROMPT, last], name, tokens, prompt_logprobs=3)


def check_prompt_scores(tiny, request, output):
    """Covers the head at every position, for more tokens than the chosen ones."""
    rows = tiny.judge.logprobs(request.adapter, request.input_ids)
    for entry, row in zip(output.prompt_logprobs[1:], rows, strict=False):
        assert all(abs(entry[t]["logprob"] - row[t]) <= TOLERANCE for t in entry), request.adapter


def check_together(engine, tiny, names, tokens):
    with ready_on_submit(engine):
        check_as_they_load(engine, tiny, names, tokens)


def check_as_they_load(engine, tiny, names, tokens):
    requests = [request_for(tiny, name, tokens) for name in names]
    for request, (output,) in zip(requests, engine.generate(requests), strict=True):
        tiny.judge.check(request.adapter, request.input_ids, output)
        check_prompt_scores(tiny, request, output)
