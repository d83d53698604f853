"""A tiny random twin of any model type in transformers, made by overriding its config's sizes."""

import inspect
import re

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from loraplex.models.vision_families import HOSTED_VISION_FAMILIES
from tests.support.judge import Judge
from tests.support.tiny import BOS, CONTEXT, EOS, VOCAB, Tiny, randomise, save_tokenizer

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# Checkpoints with a vision tower, whose twins are whole although only text is sent to them.
MULTIMODAL = tuple(HOSTED_VISION_FAMILIES)
TYPES = sorted({*CAUSAL, *MULTIMODAL})
WINDOW, LAYERS = 24, 4
_MAX_PARAMETERS = 20_000_000

# The first pattern that matches a key of the config gives its value.
_SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?|decoder_vocab_size": VOCAB,
    r"hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|(in|out)put_embedding_size": 64,
    r"word_embed_proj_dim|out_hidden_size|lru_width|attention_hidden_size|output_proj_dims": 64,
    r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|num_blocks": LAYERS,
    r"num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads": 4,
    r"(swa_)?num_key_value_heads|num_kv_heads": 2,
    r"(swa_|global_|v_|attention_)?head_dim|kv_channels|d_head": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r"(kv|q|o)_lora_rank": 24,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|dff|d_inner": 48,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"n_groups?|topk_group|n_shared_experts|mamba_n_groups": 1,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"max_position_embeddings|n_positions|max_seq_len|max_target_positions|context_length": CONTEXT,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size|index_topk": WINDOW,
    r"linear_(key|value)_head_dim|linear_head_dim|mamba_(d_head|head_dim)|index_head_dim": 16,
    r"linear_num_(key_|value_)?heads": 4,
    # With few heads, a sparse attention's scores tie at zero, and the choice among ties varies.
    r"index_n_heads": 32,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r"(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size": 8,
    r"mamba_d_ssm": 128,
    r"depth": 1,
    r"bos_token_id|decoder_start_token_id": BOS,
    r"eos_token_id|forced_eos_token_id|pad_token_id": EOS,
    r"is_decoder|causal": True,
}
_ATTENTION = ["linear_attention", "full_attention"] * 2
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_LATENT = {"num_key_value_heads": 4, "head_dim": None}
# What the patterns cannot settle. None leaves a key at its default.
_OWN = {
    "bailing_hybrid": {"layer_types": _ATTENTION},
    "kimi_linear": {"layer_types": _ATTENTION},
    "nemotron": {"num_key_value_heads": 2},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "bamba": {"attn_layer_indices": [1, 3]},
    "codegen": {"n_ctx": CONTEXT},
    "gemma4_text": {"enable_moe_block": False, "layer_types": None},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _ATTENTION},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba": {"intermediate_size": None},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_moe_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
}


class NoTwinError(Exception):
    """transformers cannot build or run the type at these sizes."""


class TwinJudge(Judge):
    def __init__(self, model_type, tiny):
        super().__init__(tiny.model, tiny.adapters)
        self.auto_class = auto_class(model_type)


def auto_class(model_type):
    name = "ImageTextToText" if model_type in MULTIMODAL else "CausalLM"
    return getattr(transformers, f"AutoModelFor{name}")


def save_twin(folder, model_type, config=None):
    """With the adapters "all", on every linear module, and "some", on a third of them."""
    tiny = Tiny(folder / "model", folder / "adapters")
    try:
        config = config or shrink(type(transformers.AutoConfig.for_model(model_type)))
        with torch.device("meta"):
            size = auto_class(model_type).from_config(config).num_parameters()
        if size > _MAX_PARAMETERS:
            raise ValueError(f"it still has {size} parameters")
        torch.manual_seed(0)
        model = auto_class(model_type).from_config(config)
        # Decay rates and the like keep their own initial values, which are in range.
        parameters = model.named_parameters()
        randomise((name, p) for name, p in parameters if name.endswith(("weight", "bias", "proj")))
        model.generation_config = transformers.GenerationConfig()  # which forces no token
        model.save_pretrained(tiny.model)
        save_tokenizer(tiny.model)
        tiny.judge = TwinJudge(model_type, tiny)
        if not tiny.judge.logprobs(None, list(range(3, 70))).isfinite().all():
            raise ValueError("its logits are not finite")
        targets = linear_modules(tiny.judge.model(None))
        save_twin_adapter(tiny, "all", r=3, target_modules=targets)
        save_twin_adapter(tiny, "some", r=5, target_modules=targets[1::3], use_rslora=True)
    except Exception as error:
        raise NoTwinError(f"{type(error).__name__}: {error}"[:200]) from error
    return tiny


def save_twin_adapter(tiny, name, **options):
    base = tiny.judge.auto_class.from_pretrained(tiny.model, dtype=torch.float32)
    torch.manual_seed(len(name))
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    randomise(((key, p) for key, p in model.named_parameters() if p.requires_grad), gain=0.2)
    model.save_pretrained(tiny.adapters / name)


def linear_modules(model):
    """PEFT refuses a LoRA on a Mamba's out_proj, and loses one on Laguna's shared experts."""
    plain = (torch.nn.Linear.forward, transformers.Conv1D.forward)
    kind = model.config.model_type
    is_mamba = "mamba" in kind or kind == "nemotron_h" or hasattr(model.config, "mamba_expand")
    left_out = "out_proj" if is_mamba else "shared_experts" if kind == "laguna" else "lm_head"
    return [
        name
        for name, module in model.named_modules()
        if (type(module).forward in plain or type(module).__name__ == "FalconLinear")
        and module is not model.get_output_embeddings()
        and left_out not in name
    ]


def shrink(config_class):
    default, sizes = config_class(), {}
    accepted = inspect.signature(config_class.__init__).parameters
    for key in accepted:
        # A key may be stored under another name, and some attributes raise when they are read.
        value = vars(default).get(key, vars(default).get(default.attribute_map.get(key)))
        if isinstance(value, transformers.PreTrainedConfig):
            sizes[key] = shrink(type(value))
        elif isinstance(value, int) or _is_required(key):
            patterns = (pattern for pattern in _SIZES if re.fullmatch(pattern, key))
            if pattern := next(patterns, None):
                sizes[key] = _SIZES[pattern]
    if "is_decoder" in accepted:
        sizes["is_decoder"] = True
    sizes |= (_LATENT if "kv_lora_rank" in sizes else {}) | _OWN.get(default.model_type, {})
    return config_class(**{key: value for key, value in sizes.items() if value is not None})


def _is_required(key):
    """Some configs leave these unset, although the model cannot do without them."""
    return re.fullmatch(
        r"num_experts(_per_tok)?|n_(routed|shared)_experts|head_dim|vocab_size", key
    )
