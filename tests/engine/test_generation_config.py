"""Every key of generation_config.json is obeyed as `generate` does, inert, or refused by name."""

import itertools
import json
import shutil

import pytest
import torch
import transformers

from loraplex import InvalidArgumentError, Request
from loraplex.sampling.generation_config import INERT, OBEYED, REFUSED
from loraplex.text.tokenizer import TextRules
from tests.support.engines import make_engine
from tests.support.folders import edit_json
from tests.support.tiny import CONTEXT, END_OF_TURN, EOS, Tiny, random_prompt

# It repeats itself, so that drafts are made and n-grams recur.
PROMPT = random_prompt(6) * 3
ENDS = [EOS, END_OF_TURN]
LENGTH = 24


class Served:
    """Serves one adapter under a new name for each generation config."""

    def __init__(self, tiny, engine):
        self.tiny, self.engine, self._numbers = tiny, engine, itertools.count()

    def adapter(self, config):
        name = f"configured-{next(self._numbers)}"
        folder = shutil.copytree(self.tiny.adapters / "q-v", self.tiny.adapters / name)
        (folder / "generation_config.json").write_text(json.dumps(config))
        return name

    def outputs(self, config, prompt=PROMPT, **sampling):
        adapter = "q-v" if config is None else self.adapter({"do_sample": False} | config)
        request = Request(input_ids=prompt, adapter=adapter, sampling=sampling)
        return self.engine.generate([request])[0]

    def tokens(self, config, prompt=PROMPT, **sampling):
        return self.outputs(config, prompt, **sampling)[0].token_ids


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    own = tiny.copy(tmp_path_factory.mktemp("configured"))
    with make_engine(own, draft_tokens=4) as engine:
        yield Served(own, engine)


@pytest.fixture(scope="module")
def generate(tiny):
    def run(config, prompt=PROMPT):
        inputs, config = torch.tensor([prompt]), transformers.GenerationConfig(**config)
        output = tiny.judge.model("q-v").generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), generation_config=config
        )
        return output[0, len(prompt) :].tolist()

    return run


PLAIN = {"eos_token_id": ENDS, "max_new_tokens": LENGTH}
EAGER_TO_END = {"sequence_bias": [[[EOS], 50.0]]}
# Makes the model go round the prompt, so that drafts are accepted.
LOOPING = {"sequence_bias": [[PROMPT[i : i + 2], 9.0] for i in range(6)]}
# name: from the plain answer, the keys to start with and the keys to add
CASES = {
    "bad words": lambda free: ({}, {"bad_words_ids": [free[2:4], [free[9]], [EOS]]}),
    "a bad word begun in the prompt": lambda free: (
        {},
        {"bad_words_ids": [[*PROMPT[-2:], free[0]]]},
    ),
    "a bad word in a draft": lambda _: (LOOPING, {"bad_words_ids": [(PROMPT * 2)[:28]]}),
    "the end is no bad word": lambda _: ({"bad_words_ids": [[EOS]]}, EAGER_TO_END),
    "suppressed": lambda free: ({}, {"suppress_tokens": [*free[1:4], -1, 10**6]}),
    "suppressed first": lambda free: ({}, {"begin_suppress_tokens": free[:6]}),
    "biases": lambda free: (
        {},
        {"sequence_bias": [[free[1:3], -9.0], [[free[1], 7], 1.0], [[7], 2.0], [[7], 3.0]]},
    ),
    "an infinite bias": lambda free: ({}, {"sequence_bias": [[[free[1]], -float("inf")]]}),
    "no token twice": lambda _: (LOOPING, {"no_repeat_ngram_size": 1}),
    "no pair twice": lambda _: (LOOPING, {"no_repeat_ngram_size": 2}),
    "no long run twice": lambda _: (LOOPING, {"no_repeat_ngram_size": 17}),
    "no run of the prompt": lambda _: (LOOPING, {"encoder_no_repeat_ngram_size": 4}),
    "the prompt favoured": lambda _: ({}, {"encoder_repetition_penalty": 3.0}),
    "repetition": lambda _: (LOOPING, {"repetition_penalty": 3.0}),
    "min_new_tokens": lambda _: (EAGER_TO_END, {"min_new_tokens": 5}),
    "min_length": lambda _: (EAGER_TO_END, {"min_length": len(PROMPT) + 3}),
    "a minimum past the maximum": lambda _: (EAGER_TO_END, {"min_new_tokens": 99}),
    "max_new_tokens": lambda _: (LOOPING, {"max_new_tokens": 270, "max_length": 30}),
    "max_length": lambda _: ({}, {"max_new_tokens": None, "max_length": len(PROMPT) + 5}),
    "max_time": lambda _: ({}, {"max_time": 1e-9}),
    "forced end": lambda _: (LOOPING, {"forced_eos_token_id": EOS, "min_new_tokens": 99}),
    "decay": lambda _: ({}, {"exponential_decay_length_penalty": [3, 1.6]}),
    "decay after a minimum": lambda _: (
        {"min_new_tokens": 15},
        {"exponential_decay_length_penalty": [1, 3.0]},
    ),
}


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize("case", CASES)
def test_a_key_is_obeyed_as_generate_does(served, generate, case):
    start, keys = CASES[case](generate(PLAIN))
    expected = generate(PLAIN | start | keys)
    assert expected != generate(PLAIN | start)
    outputs = served.outputs(PLAIN | start | keys, n=2)
    assert [output.token_ids for output in outputs] == [expected] * 2


def test_drafts_are_accepted_under_these_keys(served):
    before = served.engine.info()["accepted_tokens"]
    served.tokens(PLAIN | LOOPING | {"no_repeat_ngram_size": 30, "repetition_penalty": 1.01})
    assert served.engine.info()["accepted_tokens"] > before


def test_a_forced_first_token_comes_before_the_beginning(served, generate):
    config = PLAIN | {"forced_bos_token_id": 9}
    config |= {"begin_suppress_tokens": generate(config, [5])[:2]}
    for prompt in ([5], [5, 6]):
        assert served.tokens(config, prompt) == generate(config, prompt)


def test_a_request_gives_the_same_keys_and_overrides_them(served, generate):
    free = generate(PLAIN)
    keys = {"bad_words_ids": [free[2:4]], "suppress_tokens": [free[0]], "no_repeat_ngram_size": 2}
    as_parameters = {key: json.dumps(value) for key, value in keys.items()}
    greedy = {"temperature": 0, "max_tokens": LENGTH}
    assert served.tokens(None, **greedy, **as_parameters) == generate(PLAIN | keys)
    off = {"bad_words_ids": [], "suppress_tokens": [], "no_repeat_ngram_size": 0}
    assert served.tokens(PLAIN | keys, **off) == free
    keys |= {"max_new_tokens": 3, "num_beams": 2}
    assert served.tokens(keys, **greedy, use_generation_config=False) == free
    assert served.tokens(PLAIN | {"max_new_tokens": 3}, max_tokens=LENGTH) == free
    assert served.tokens(PLAIN | EAGER_TO_END | {"min_new_tokens": 9}, min_tokens=0) == [EOS]


def test_a_files_limit_past_the_context_stops_at_the_context(served):
    prompt = random_prompt(CONTEXT - 5)
    assert len(served.tokens({"max_new_tokens": 2048}, prompt, ignore_eos=True)) == 5


@pytest.mark.parametrize(
    "keys",
    [
        {"do_sample": True, "top_p": 0.0},
        {"do_sample": True, "top_k": 1, "top_p": 1.5, "typical_p": 2.0, "eta_cutoff": 3.0},
        {"temperature": 0, "top_k": 0, "top_p": None},
        {"temperature": -1, "top_k": -5, "top_p": -1, "min_p": 7},
        {"no_repeat_ngram_size": -1, "min_length": -1, "num_beams": 1, "penalty_alpha": 0.0},
        {"length_penalty": 2.0, "early_stopping": True, "cache_implementation": "hybrid"},
        {"renormalize_logits": True, "remove_invalid_values": True, "chat_format": "chatml"},
    ],
    ids=str,
)
def test_odd_values_that_generate_accepts(served, generate, keys):
    assert served.tokens(PLAIN | keys) == generate(PLAIN | keys) == generate(PLAIN)


REFUSALS = [
    ({"num_beams": 4}, {"num_beams": 1}),
    ({"penalty_alpha": 0.6, "top_k": 4}, {"penalty_alpha": 0}),
    ({"guidance_scale": 1.5}, {"guidance_scale": "1.0"}),
    ({"dola_layers": "high"}, {"dola_layers": False}),
    ({"constraints": [{}]}, {"constraints": []}),
    ({"force_words_ids": [[5]]}, {"force_words_ids": "[]"}),
    ({"token_healing": True}, {"token_healing": False}),
    ({"watermarking_config": {}}, {"watermarking_config": False}),
    ({"is_assistant": True}, {"is_assistant": False}),
    ({"assistant_ensemble_weight": 0.5, "use_mtp": True}, {"assistant_ensemble_weight": 1}),
    ({"cache_implementation": "quantized"}, {"cache_implementation": "dynamic"}),
    ({"num_return_sequences": 3}, {"n": 1}),
    ({"bad_words_ids": [5]}, {"bad_words_ids": []}),
    ({"top_p": -1, "do_sample": True}, {"top_p": 1e-9}),
    ({"max_length": 5, "max_new_tokens": None}, {"max_tokens": LENGTH}),
    ({"max_new_tokens": 0}, {"max_tokens": LENGTH}),
]


@pytest.mark.parametrize(("keys", "override"), REFUSALS, ids=str)
def test_what_cannot_be_obeyed_is_refused_until_overridden(served, generate, keys, override):
    message = f"generation_config.json: .*{next(iter(keys))}.* Set '{next(iter(override))}'"
    with pytest.raises(InvalidArgumentError, match=message):
        served.tokens(PLAIN | keys)
    assert served.tokens(PLAIN | keys, **override) == generate(PLAIN)


def test_every_key_of_transformers_is_classed():
    keys = vars(transformers.GenerationConfig()).keys()
    assert keys - OBEYED - REFUSED - INERT == set(), "class these in models/generation_config.py"
    assert len(OBEYED | REFUSED | INERT) == len(OBEYED) + len(REFUSED) + len(INERT)
    assert {next(iter(keys)) for keys, _ in REFUSALS} >= REFUSED


def test_bans_hold_inside_a_grammar(served, tiny):
    a, b = tiny.tokenizer.convert_tokens_to_ids(["A", "B"])
    config = {"suppress_tokens": [a], "forced_eos_token_id": EOS, "min_new_tokens": 9}
    keys = {"regex": "[AB]{3}", "max_tokens": 3, "logit_bias": {a: 50}}
    assert served.tokens(config, **keys) == [b] * 3
    with pytest.raises(InvalidArgumentError, match="every token that the grammar allows is banned"):
        served.tokens(config | {"bad_words_ids": [[b, b]]}, **keys)


def test_the_models_own_config_json_stands_in(tiny, tmp_path):
    model = shutil.copytree(tiny.model, tmp_path / "model")
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", do_sample=False, suppress_tokens=[*range(200)], num_beams=2)
    judge = transformers.AutoModelForCausalLM.from_pretrained(model)
    expected = judge.generate(torch.tensor([PROMPT]), max_new_tokens=9, num_beams=1)
    assert "num_beams" in TextRules.read(model).warnings[0]
    with make_engine(Tiny(model, tiny.adapters)) as engine:
        with pytest.raises(InvalidArgumentError, match="num_beams"):
            engine.generate([Request(input_ids=PROMPT)])
        request = Request(input_ids=PROMPT, sampling={"max_tokens": 9, "num_beams": 1})
        assert engine.generate([request])[0][0].token_ids == expected[0, len(PROMPT) :].tolist()
