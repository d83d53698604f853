"""Adapters as sentence-transformers saves them. That library is also their judge."""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.tasks import lora
from tests.support.tiny import randomise


def save_embedder(tiny, name, pooling="mean", stages=(), pools_prompt=True, **options):
    """A stage is a dense layer's width, or None to normalise."""
    torch.manual_seed(len(name))
    first = modules.Transformer(str(tiny.model), model_kwargs={"dtype": torch.float32})
    first.tokenizer.pad_token = first.tokenizer.pad_token or first.tokenizer.eos_token
    parts = [
        first,
        modules.Pooling(first.get_embedding_dimension(), pooling, include_prompt=pools_prompt),
    ]
    width = parts[-1].get_embedding_dimension()
    for stage in stages:
        parts.append(modules.Dense(width, stage) if stage else modules.Normalize())
        width = stage or width
    return add_and_save(
        SentenceTransformer(modules=parts, device="cpu", **options), tiny, name, None
    )


def save_cross_encoder(tiny, name):
    return add_and_save(
        CrossEncoder(str(tiny.model), num_labels=1, device="cpu"), tiny, name, "SEQ_CLS"
    )


def load_embedder(folder):
    return SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})


def load_cross_encoder(folder):
    return CrossEncoder(str(folder), device="cpu")


def add_and_save(model, tiny, name, task):
    targets = r".*\.\d+\..*(query|dense|v_proj|up_proj)"
    saved = {"modules_to_save": ["classifier"]} if task else {}
    model.add_adapter(lora(task or "FEATURE_EXTRACTION", targets, **saved))
    randomise(((key, p) for key, p in model.named_parameters() if p.requires_grad), gain=0.5)
    model.save_pretrained(str(tiny.adapters / name), create_model_card=False)
    return name
