"""Random Baichuan checkpoints, and two judges for them, since transformers has no Baichuan.

data/baichuan2_13b.json holds what the publisher's own Baichuan2-13B-Chat code answered, in fp32, on
the checkpoint of `save_recorded` with each adapter merged in. So its draws must keep their order.
"""

import json
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import sentencepiece
import torch
import transformers

from tests.support.judge import TOLERANCE
from tests.support.tiny import Tiny

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "baichuan2_13b.json").read_text())
USER, ASSISTANT = 195, 196
_LAYERS = 2


def check_recorded(case, answer):
    assert answer.token_ids == case["token_ids"]
    assert np.allclose(answer.token_logprobs, case["token_logprobs"], rtol=0, atol=TOLERANCE)


def save_pieces(folder):
    """SentencePiece as Baichuan sets it up: BPE, bytes for the rest, and no space put in front."""
    lines = ["the quick brown fox jumps over the lazy dog", "many small adapters share one model"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=320,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    settings = {
        "auto_map": {"AutoTokenizer": ["tokenization_baichuan.BaichuanTokenizer", None]},
        "tokenizer_class": "BaichuanTokenizer",
        "add_bos_token": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_recorded(root, vocab=125696, heads=10, dtype=torch.float32, **config):
    """With the defaults, the checkpoint that RECORDED is for."""
    stream, hidden, inner = np.random.RandomState(0), 16 * heads, 40 * heads

    def draw(std, *shape):
        return torch.tensor(std * stream.standard_normal(shape), dtype=torch.float32)

    in_layer = [
        ("self_attn.W_pack", 3 * hidden, hidden),
        ("self_attn.o_proj", hidden, hidden),
        ("mlp.gate_proj", inner, hidden),
        ("mlp.up_proj", inner, hidden),
        ("mlp.down_proj", hidden, inner),
    ]
    layers = [f"model.layers.{i}" for i in range(_LAYERS)]
    matrices = [(f"{layer}.{name}", m, n) for layer in layers for name, m, n in in_layer]
    norms = [f"{x}.{norm}_layernorm" for x in layers for norm in ("input", "post_attention")]
    weights = {name: draw(n**-0.5, m, n) for name, m, n in matrices}
    weights |= {name: 1 + draw(0.1, hidden) for name in norms}
    weights["model.embed_tokens"] = draw(0.5, vocab, hidden)
    weights["model.norm"] = 2 + draw(0.1, hidden)
    weights["lm_head"] = draw(0.3, vocab, hidden) * draw(0.5, vocab, 1).exp()

    tiny = Tiny(root / "model", root / "adapters")
    tiny.model.mkdir(parents=True)
    homes = {f"{name}.weight": f"pytorch_model-{i % 3}.bin" for i, name in enumerate(weights)}
    for file in set(homes.values()):
        own = (key for key, home in homes.items() if home == file)
        torch.save(
            {k: weights[k.removesuffix(".weight")].to(dtype) for k in own}, tiny.model / file
        )
    sizes = {
        "architectures": ["BaichuanForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_baichuan.BaichuanConfig"},
        "model_type": "baichuan",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_hidden_layers": _LAYERS,
        "model_max_length": 512,
        "rms_norm_eps": 1e-6,
    }
    generation = {"user_token_id": USER, "assistant_token_id": ASSISTANT, "eos_token_id": 2}
    (tiny.model / "config.json").write_text(json.dumps(sizes | config))
    (tiny.model / "generation_config.json").write_text(json.dumps(generation))
    (tiny.model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    save_pieces(tiny.model)

    for adapter, rank, count in (("w-pack", 1, 1), ("all-linear", 8, 5)):
        targets, tensors = [name.partition(".")[2] for name, *_ in in_layer[:count]], {}
        for name, m, n in (matrix for matrix in matrices if matrix[0].endswith(tuple(targets))):
            tensors[f"base_model.model.{name}.lora_A.weight"] = draw(n**-0.5, rank, n)
            tensors[f"base_model.model.{name}.lora_B.weight"] = draw(0.015 * rank**0.5, m, rank)
        options = {"task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 32, "target_modules": targets}
        peft.LoraConfig(**options).save_pretrained(tiny.adapters / adapter)
        safetensors.torch.save_file(tensors, tiny.adapters / adapter / "adapter_model.safetensors")
    return tiny


def save_as_phi3(tiny, root, normed_head):
    """A 7B is a Llama with a fused q/k/v, which is what Phi-3 is. Its adapter is w-pack."""
    raw = json.loads((tiny.model / "config.json").read_text())
    weights = {}
    for file in tiny.model.glob("*.bin"):
        weights |= {k.replace("W_pack", "qkv_proj"): v.float() for k, v in torch.load(file).items()}
    for key in [key for key in weights if "gate_proj" in key]:
        pair = [weights.pop(key), weights.pop(key.replace("gate", "up"))]
        weights[key.replace("gate", "gate_up")] = torch.cat(pair)
    if normed_head:
        weights["lm_head.weight"] = torch.nn.functional.normalize(weights["lm_head.weight"])
    sizes = {k: v for k, v in raw.items() if k.endswith(("_size", "_heads", "_layers", "_eps"))}
    twin = Tiny(root / "model", root / "adapters")
    config = transformers.Phi3Config(**sizes, pad_token_id=None, eos_token_id=2)
    config.save_pretrained(twin.model)
    safetensors.torch.save_file(weights, twin.model / "model.safetensors")

    source, folder = tiny.adapters / "w-pack", twin.adapters / "w-pack"
    peft.LoraConfig(r=1, lora_alpha=32, target_modules=["qkv_proj"]).save_pretrained(folder)
    tensors = safetensors.torch.load_file(source / "adapter_model.safetensors")
    tensors = {key.replace("W_pack", "qkv_proj"): value for key, value in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return twin
