"""GPT-2: learned positions, layer norms, an MLP with no gate, and Conv1D modules with biases."""

from typing import Any

from loraplex.kernels.layout import GELU, Attention
from loraplex.models.config import PRODUCTS, LayerForm, ModelConfig, Names, Rope

CLASSES = ("GPT2LMHeadModel",)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
    "add_cross_attention": (False,),
}
_NAMES = Names(
    prefix="transformer.",
    layer="h",
    in_layer={
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "gate_up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
    },
    embedding="wte",
    final_norm="ln_f",
    default_targets=("c_attn",),
    positions="wpe",
    transposed=True,
)


def describe(config: Any) -> ModelConfig:
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    divisors = [
        i + 1 if config.scale_attn_by_inverse_layer_idx else 1 for i in range(config.n_layer)
    ]
    no_rope = Rope((0.0,) * (head_dim // 2))
    return ModelConfig(
        family=config.model_type,
        names=_NAMES,
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_kv_heads=config.n_head,
        head_dim=head_dim,
        layers=tuple(LayerForm(Attention(scale / divisor), no_rope) for divisor in divisors),
        context_length=config.n_positions,
        norm_eps=float(config.layer_norm_epsilon),
        tied_head=config.tie_word_embeddings,
        biased=frozenset(PRODUCTS),
        activation=GELU._replace(gated=False),
        layer_norm=True,
    )
