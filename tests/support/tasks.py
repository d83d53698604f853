"""Tiny encoders and encoder-decoders, adapters of any method and task, and their judges."""

import json
import zlib
from functools import cache

import peft
import tokenizers
import torch
import transformers

from loraplex import Request
from tests.support.judge import TOLERANCE
from tests.support.tiny import VOCAB, Tiny, randomise, save_tokenizer

CLASSES = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_2_SEQ_LM": transformers.AutoModelForSeq2SeqLM,
    "SEQ_CLS": transformers.AutoModelForSequenceClassification,
    "TOKEN_CLS": transformers.AutoModelForTokenClassification,
    "FEATURE_EXTRACTION": transformers.AutoModel,
}
LENGTH = 64
_BERT = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": LENGTH,
    "pad_token_id": 1,
}
_ENDS = {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 48}
_DEBERTA |= {"position_buckets": 16, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT | {"max_position_embeddings": LENGTH + 2, "type_vocab_size": 1},
    "distilbert": {"dim": 48, "hidden_dim": 70, "n_layers": 2, "n_heads": 4}
    | {"max_position_embeddings": LENGTH, "pad_token_id": 1},
    "modernbert": _BERT | _ENDS | {"local_attention": 8, "global_attn_every_n_layers": 2},
    "deberta-v2": _BERT | _DEBERTA,
}
_T5 = {"d_model": 48, "d_kv": 12, "d_ff": 70, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0}
_HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 70}
_BART = {f"{half}coder_{key}": size for half in ("en", "de") for key, size in _HALF.items()}
# name: model_type, config
ENCODER_DECODERS = {
    "t5": ("t5", _T5),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "bart": ("bart", _BART | {"d_model": 48, "max_position_embeddings": LENGTH}),
}
TEXTS = ["the quick brown fox", "a", "where many small adapters share one large model, ñ"]


def save_encoder(folder, kind, auto_class=transformers.AutoModelForPreTraining):
    """As published: with the head of its pretraining, and so with a pooler only for BERT."""
    if auto_class is transformers.AutoModelForPreTraining and kind != "bert":
        auto_class = transformers.AutoModelForMaskedLM
    tiny = _save(folder, auto_class, kind, ENCODERS[kind])
    backend = tokenizers.Tokenizer.from_file(str(tiny.model / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <end>",
        pair="<s> $A <end> $B:1 <end>:1",
        special_tokens=[("<s>", 0), ("<end>", 2)],
    )
    inputs = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind == "bert")
    (tiny.model / "chat_template.jinja").unlink()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="</s>",
        model_max_length=LENGTH,
        model_input_names=inputs,
    ).save_pretrained(tiny.model)
    return tiny


def save_encoder_decoder(folder, name):
    return _save(folder, transformers.AutoModelForSeq2SeqLM, *ENCODER_DECODERS[name])


def _save(folder, auto_class, kind, options):
    torch.manual_seed(0)
    model = auto_class.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, **options)
    )
    # T5 does not scale its attention, and takes its smaller first weights to make up for that.
    randomise(model.named_parameters(), gain=0.5 if kind == "t5" else 1)
    tiny = Tiny(folder / "model", folder / "adapters")
    tiny.adapters.mkdir(parents=True)
    model.save_pretrained(tiny.model)
    save_tokenizer(tiny.model)
    return tiny


def load_base(tiny, task, **options):
    own = {"dtype": torch.float32, "attn_implementation": "eager"}
    return CLASSES[task or "CAUSAL_LM"].from_pretrained(tiny.model, **own, **options)


def train(tiny, name, config, labels=None):
    """Saves an adapter whose trained weights are random. `labels` is a count, or their names."""
    options = {} if labels is None else {"num_labels": labels}
    if isinstance(labels, list):
        options = {"id2label": dict(enumerate(labels))}
    base = load_base(tiny, config.task_type, **options)
    torch.manual_seed(zlib.crc32(name.encode()))
    model = peft.get_peft_model(base, config)
    randomise(((key, p) for key, p in model.named_parameters() if p.requires_grad), gain=0.5)
    model.save_pretrained(tiny.adapters / name)
    if isinstance(labels, list):
        base.config.save_pretrained(tiny.adapters / name)
    return name


def lora(task, targets="all-linear", **options):
    return peft.LoraConfig(task_type=task, r=3, lora_alpha=4, target_modules=targets, **options)


def virtual(task):
    own = {"task_type": task, "num_virtual_tokens": 19}
    return {
        "prompt": peft.PromptTuningConfig(**own),
        "p-tuning": peft.PromptEncoderConfig(encoder_hidden_size=9, **own),
        "prefix": peft.PrefixTuningConfig(**own),
        "projected": peft.PrefixTuningConfig(prefix_projection=True, encoder_hidden_size=9, **own),
    }


@cache
def _load(model, folder, labels):
    task = json.loads((folder / "adapter_config.json").read_text())["task_type"]
    base = load_base(Tiny(model, folder), task, **({"num_labels": labels} if labels else {}))
    return peft.PeftModel.from_pretrained(base, folder).eval()


def to_classify(adapter, text, pair=None, **sampling):
    return Request(text=text, text_pair=pair, adapter=adapter, task="classify", sampling=sampling)


def to_embed(adapter, text, **sampling):
    return Request(text=text, adapter=adapter, task="embed", sampling=sampling)


@torch.no_grad()
def check_logits(tiny, adapter, inputs, logits):
    """`inputs` are from the tokenizer, and `logits` are a row for the text or for each token."""
    model = _load(tiny.model, tiny.adapters / adapter, len(logits[0]))
    tensors = {key: torch.tensor([own]) for key, own in inputs.items()}
    expected = model(**tensors).logits.flatten(0, -2)[-len(inputs["input_ids"]) :]
    assert_close(logits, expected, adapter)


def assert_close(actual, expected, note=None):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape, note
    assert (actual - expected).abs().max() <= TOLERANCE, note


@torch.no_grad()
def check_generation(tiny, adapter, task, prompt, answer):
    """By `generate`, which is where PEFT puts virtual tokens as it would in service."""
    model = _load(tiny.model, tiny.adapters / adapter, None) if adapter else load_base(tiny, task)
    ids, count = torch.tensor([prompt]), len(answer.token_ids)
    expected = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        eos_token_id=-1,
        pad_token_id=1,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    token_ids = expected.sequences[0, -count:]
    assert answer.token_ids == token_ids.tolist(), adapter
    scores = torch.cat(expected.logits).log_softmax(-1)[range(count), token_ids]
    assert_close(answer.token_logprobs, scores, adapter)
