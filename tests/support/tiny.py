"""Tiny models, adapters and a tokenizer, all made on the spot with no network."""

import copy
import random
import shutil
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

from tests.support.judge import Judge

transformers.logging.disable_progress_bar()

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VOCAB, CONTEXT = 333, 320
BOS, EOS, END_OF_TURN = 0, 1, 2

TEMPLATE = (
    "<s>{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
    "{% if mood is defined %}{{ mood }}! {% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'nobody' %}{{ raise_exception('no such role') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# Sizes that no vector or tile divides, so that every edge is met.
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 150,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 80}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
_GEMMA = {"head_dim": 12, "sliding_window": 21, "query_pre_attn_scalar": 20}
_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
_GEMMA3 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_FACTORS = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 3.0], "long_factor": [9.0] * 6}
_PHI3 = {
    "pad_token_id": None,
    "sliding_window": 50,
    "max_position_embeddings": 8 * CONTEXT,
    "original_max_position_embeddings": CONTEXT,
    "rope_scaling": {"type": "longrope"} | _FACTORS,
}

# name: model_type, config, stored dtype
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, torch.float32),
    "llama3": (
        "llama",
        {"rope_parameters": _LLAMA3 | _SCALED, "tie_word_embeddings": True},
        torch.bfloat16,
    ),
    "linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
        torch.float16,
    ),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn"} | _SCALED}, torch.bfloat16),
    "mistral": ("mistral", {"sliding_window": 19}, torch.bfloat16),
    "qwen2": ("qwen2", _LATE_WINDOW | {"tie_word_embeddings": True}, torch.bfloat16),
    "qwen3": ("qwen3", {"head_dim": 20}, torch.bfloat16),
    "phi3": ("phi3", _PHI3, torch.bfloat16),
    "gemma2": ("gemma2", _GEMMA | _CAPS, torch.float32),
    "gemma3": ("gemma3_text", _GEMMA | _GEMMA3, torch.bfloat16),
    "gpt2": ("gpt2", {"n_inner": 150, "scale_attn_by_inverse_layer_idx": True}, torch.float32),
}

# name: LoraConfig's arguments, stored dtype
ADAPTERS = {
    "full": ({"r": 17, "lora_alpha": 20, "target_modules": PROJECTIONS}, torch.float32),
    "q-v": ({"r": 1, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"]}, torch.bfloat16),
    "team/mlp": ({"r": 5, "target_modules": ["up_proj", "mlp.down_proj"]}, torch.float16),
    "wide": ({"r": 128, "lora_alpha": 64, "target_modules": ["k_proj", "o_proj"]}, torch.bfloat16),
}


# What the families with fused projections call them.
_FUSED = {
    "phi3": ["qkv_proj"] * 3 + ["o_proj", "gate_up_proj", "gate_up_proj", "down_proj"],
    "gpt2": ["c_attn"] * 3 + ["attn.c_proj", "c_fc", "c_fc", "mlp.c_proj"],
}


def renamed(family, options):
    if family not in _FUSED:
        return options
    names = dict(zip(PROJECTIONS, _FUSED[family], strict=True))
    targets = {names[target.removeprefix("mlp.")] for target in options["target_modules"]}
    return options | {"target_modules": sorted(targets)}


def random_prompt(length, seed=0):
    generator = random.Random(seed * 1000 + length)
    return [generator.randrange(3, VOCAB) for _ in range(length)]


def save_tokenizer(folder):
    """Byte-level BPE with few merges, so that most characters past ASCII span several tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB - 8,  # as in real models, the embedding has rows to spare
        special_tokens=["<s>", "</s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "the quick brown fox jumps over the lazy dog and then the other foxes follow it home, "
        "where many small adapters share one large model without waiting for their turn"
    )
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)


@torch.no_grad()
def randomise(parameters, gain=1.0):
    """Fresh norms, biases and lora_B are all ones or zeros, which would hide faults."""
    for name, parameter in parameters:
        if parameter.ndim >= 2:
            parameter.normal_(std=gain * parameter[0].numel() ** -0.5)
        else:
            parameter.normal_(mean=0.0 if name.endswith("bias") else 1.0, std=0.3)


def save_model(folder, model_type, options, dtype, **saving):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | options))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model.named_parameters(), gain=1.5)
    model.generation_config.eos_token_id = [END_OF_TURN]
    model.to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return folder


def save_adapter(folder, base, options, dtype=torch.float32, vocab=None, alter=None, **saving):
    """Saved by PEFT itself. The folder's name seeds it. `alter` may change the base first."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(zlib.crc32(Path(folder).name.encode()))
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    if alter:
        with torch.no_grad():
            alter(model)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    randomise(((name, p) for name, p in model.named_parameters() if p.requires_grad), gain=0.5)
    model.to(dtype).save_pretrained(folder, **saving)
    return folder


@dataclass
class Tiny:
    model: Path
    adapters: Path

    @cached_property
    def judge(self):
        return Judge(self.model, self.adapters)

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def copy(self, folder):
        """With an adapter folder that a test may change."""
        return Tiny(self.model, shutil.copytree(self.adapters, folder / "adapters"))


class Zoo:
    """Each family's model and adapters, made on first use."""

    def __init__(self, root):
        self._root, self._made = root, {}

    def __getitem__(self, family):
        if family not in self._made:
            tiny = Tiny(self._root / family / "model", self._root / family / "adapters")
            sharding = {"max_shard_size": "60KB"} if family == "mistral" else {}
            save_model(tiny.model, *FAMILIES[family], **sharding)
            for name, (options, dtype) in ADAPTERS.items():
                save_adapter(tiny.adapters / name, tiny.model, renamed(family, options), dtype)
            self._made[family] = tiny
        return self._made[family]
