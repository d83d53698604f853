"""What each key of generation_config.json means for a request that leaves it unset.

A key is obeyed as `generate` obeys it, or changes nothing, or refuses the request by name.
`generate` ignores keys that transformers does not know, and so does Loraplex.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import read_object
from loraplex.sampling.params import LENGTHS, READERS, SHARED, UNIMPLEMENTED, Refusal
from loraplex.sampling.values import BadWords, integer, only, to_number

FILE = "generation_config.json"
REFUSED = frozenset({*UNIMPLEMENTED, "num_return_sequences"})
OBEYED = frozenset({*SHARED, *LENGTHS, "do_sample", "stop_strings", "eos_token_id"}) - REFUSED
INERT = frozenset(
    {
        # Read only by beam search, which is refused.
        *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
        "renormalize_logits",
        # Speed and memory.
        *("use_cache", "cache_config", "max_cache_len", "low_memory", "prefill_chunk_size"),
        *("compile_config", "disable_compile", "continuous_batching_config"),
        # Speculation, which keeps the distribution.
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_early_exit"),
        *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind"),
        # What `generate` returns beside the tokens.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        "return_dict_in_generate",
        # For padded batches, empty prompts and encoder-decoder models.
        *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
        # It acts only on logits that are not finite, and those are an error here.
        "remove_invalid_values",
        *("_from_model_config", "_commit_hash", "transformers_version"),
    }
)
# Keeps only the likeliest token, as a top_p of 0 does in `generate`.
_SMALLEST_TOP_P = 1e-9


def read_generation_config(folder: Path) -> dict[str, Any]:
    """As in transformers, config.json stands in where there is no generation_config.json."""
    if (folder / FILE).exists():
        return read_object(folder / FILE)
    config = read_object(folder / "config.json")
    return {key: config[key] for key in config.keys() & (OBEYED | REFUSED)}


def model_defaults(config: Mapping[str, Any], eos_ids: Collection[int]) -> dict[str, Any]:
    """Values for SamplingParams. One that cannot be obeyed is a Refusal."""
    given = {key: value for key, value in config.items() if value is not None}
    if not given.get("do_sample", True):
        given["temperature"] = 0
    defaults: dict[str, Any] = {}
    for key in sorted(given.keys() & {*SHARED, *LENGTHS, "stop_strings", "num_return_sequences"}):
        if _is_off(key, given):
            continue
        ours = {"stop_strings": "stop", "num_return_sequences": "n"}.get(key, key)
        try:
            defaults[ours] = _read(key, given[key])
        except InvalidArgumentError as error:
            defaults[ours] = Refusal(
                f"{FILE}: {error}. Set {shown(LENGTHS.get(ours, ours))} in the request to "
                "override it, or correct the file"
            )
    if isinstance(words := defaults.get("bad_words_ids"), BadWords):
        # `generate` never bans an end-of-sequence token on its own.
        defaults["bad_words_ids"] = BadWords(w for w in words if len(w) > 1 or w[0] not in eos_ids)
    if defaults.keys() & {"max_new_tokens", "max_length"}:
        defaults["fill_context"] = True  # so that these end the answer, and not our own default
    return defaults | {"eos_token_id": tuple(sorted(eos_ids))}


def _read(key: str, value: Any) -> Any:
    if key in LENGTHS:
        return integer(1 if key.startswith("max") else 0)(key, value)
    if key == "num_return_sequences":  # a client that asked for no more reads one sample
        return only(1)(key, value)
    if key == "top_p" and to_number(value) == 0:
        return _SMALLEST_TOP_P
    if key in ("suppress_tokens", "begin_suppress_tokens") and isinstance(value, list):
        value = [token for token in value if (to_number(token) or 0) >= 0]
    return READERS["stop" if key == "stop_strings" else key](key, value)


def _is_off(key: str, config: Mapping[str, Any]) -> bool:
    """Whether `generate` would pass over that key, for a value that a request may not give."""
    if key == "cache_implementation":
        return config[key] != "quantized"  # the others lose nothing
    if key == "assistant_ensemble_weight":
        return not config.get("use_mtp") and "assistant_early_exit" not in config
    if (number := to_number(config[key])) is None:
        return False
    if key in ("top_p", "typical_p"):
        return number > 1
    if key in ("epsilon_cutoff", "eta_cutoff"):
        return not 0 < number < 1
    if key == "penalty_alpha":  # contrastive search, which picks among the top_k of a greedy run
        return number <= 0 or config.get("do_sample") is True or config.get("top_k") in (0, 1)
    return number < 0 and (key.endswith("ngram_size") or LENGTHS.get(key) == "min_tokens")
