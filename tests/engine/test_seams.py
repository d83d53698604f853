"""A new head, block or method needs only its own code, and a replay cannot skip an operation."""

from dataclasses import dataclass, replace

import peft
import pytest
import torch
import transformers

from loraplex import LoraplexError
from loraplex.adapters.peft.methods import METHODS
from loraplex.adapters.peft.methods.interface import Method
from loraplex.kernels.batching import Run
from loraplex.layers.mlp import MlpLayer
from loraplex.models.native import blocks, llama
from loraplex.runner.heads import Head, NextToken, Pending
from loraplex.runner.step import Work, launch
from loraplex.sampling.draw import Draw
from loraplex.sampling.params import SamplingParams
from tests.support.engines import check_staggered, greedy, make_engine
from tests.support.judge import Judge
from tests.support.tiny import Tiny, random_prompt


class MeanOfRows(Head):
    reads_logits = False

    @classmethod
    def launch(cls, values, readers):
        rows = {}
        for row, (head, _) in enumerate(readers):
            rows.setdefault(head, []).append(row)

        def store(*vectors):
            for head, vector in zip(rows, vectors, strict=True):
                head.vector = torch.tensor(vector)

        return [Pending([values[own].mean(0) for own in rows.values()], store)]


def test_requests_with_different_heads_share_a_step(tiny):
    prompts = [random_prompt(length) for length in (5, 9, 12)]
    draw = Draw(SamplingParams(temperature=0), "", prompts[1], 9, ())
    heads = [MeanOfRows(range(5)), NextToken(8, draw), MeanOfRows(range(2, 12))]
    works = [Work(Run(prompts[i], 0, [i], None), [heads[i]]) for i in range(3)]
    with make_engine(tiny) as engine:
        launch(engine._loop._runner, works).collect()

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    with torch.no_grad():
        assert heads[1].token_id == model(torch.tensor([prompts[1]])).logits[0, -1].argmax()
        for prompt, head in zip(prompts[::2], heads[::2], strict=True):
            hidden = model.model(torch.tensor([prompt])).last_hidden_state[0]
            assert torch.allclose(head.vector, hidden[list(head.rows)].mean(0), atol=2e-3)


class OutputScaling(Method):
    """IA3, where it has no feedforward_modules and its targets have no bias."""

    KEY_ENDINGS = (("ia3_l", "gain"),)
    IGNORED = ("init_ia3_weights",)

    def take_gain(self, saved, module, delta, base):
        return saved.require(module, "gain", module.out_features, 1)[:, 0].float()


def test_a_new_peft_method_shares_a_batch(zoo, tmp_path, monkeypatch):
    tiny = zoo["mistral"]
    monkeypatch.setitem(METHODS, "IA3", OutputScaling)
    config = peft.IA3Config(
        target_modules=["k_proj", "up_proj"], feedforward_modules=[], init_ia3_weights=False
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "ia3")
    with make_engine(Tiny(tiny.model, tmp_path)) as engine:
        requests = [greedy(random_prompt(9), name) for name in ("ia3", None)]
        check_staggered(engine, Judge(tiny.model, tmp_path), requests)


def use_mlp_layer(monkeypatch, change):
    """Llama's MLP blocks then pass their result through `change`."""

    @dataclass(frozen=True)
    class Changed(MlpLayer):
        def forward(self, context, x):
            return change(super().forward(context, x))

    monkeypatch.setattr(blocks, "MlpLayer", Changed)


@pytest.mark.parametrize(
    "change",
    [lambda x: x * 2, lambda x: x.mul_(2), lambda x: x if len(x) > 1 else None, torch.Tensor.numpy],
    ids=["new tensor", "in place", "number of rows", "numpy"],
)
def test_a_torch_operation_in_a_replayed_step_is_an_error(tiny, monkeypatch, change):
    use_mlp_layer(monkeypatch, change)
    with (
        make_engine(tiny, kernels="cpu") as engine,
        pytest.raises(LoraplexError, match="the replays would leave it out"),
    ):
        engine.generate([greedy([5, 6])])


def test_a_model_that_cannot_be_replayed_may_use_torch(tiny, tmp_path, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype=torch.float32)
    for layer in model.model.layers:
        for parameter in layer.mlp.down_proj.parameters():
            parameter.data *= 2
    model.save_pretrained(tmp_path)
    use_mlp_layer(monkeypatch, lambda x: x * 2)
    monkeypatch.setattr("loraplex.models.native.decoder.Decoder.can_replay", lambda *_: False)
    with make_engine(tiny, kernels="cpu") as engine:
        requests = [greedy(random_prompt(9), name) for name in (None, "q-v")]
        check_staggered(engine, Judge(tmp_path, tiny.adapters), requests)


def test_a_spec_follows_its_blocks(tiny):
    architecture = llama.describe(transformers.AutoConfig.from_pretrained(tiny.model))
    attention, mlp = architecture.layers[0]
    spec = replace(architecture, layers=((mlp,), (replace(attention, window=8), mlp))).spec()
    assert [cache and cache.window for cache in spec.caches] == [None, 8, None]
    assert spec.page_shape(spec.shards(1)[0], torch.float32).num_layers == 1
    names = [module.name for module in spec.projections]
    assert (len(names), names[0]) == (10, "model.layers.0.mlp.gate_proj")
    assert [module.target for module in spec.targets] == list(range(len(spec.targets)))
