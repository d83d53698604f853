"""The sampler's cuts are exact, and a row's keys cost the other rows nothing."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from loraplex.sampling import cuts
from loraplex.sampling.draw import Draw, History
from loraplex.sampling.params import SamplingParams
from loraplex.sampling.sampler import choose_tokens, score_tokens
from tests.support.engines import DEVICE

# In transformers' order.
WARPERS = {
    "top_h": transformers.TopHLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
    "epsilon_cutoff": transformers.EpsilonLogitsWarper,
    "eta_cutoff": transformers.EtaLogitsWarper,
}


@pytest.fixture(params=["by row", "in a batch"])
def either_search(request, monkeypatch):
    if request.param == "in a batch":
        monkeypatch.setattr(cuts, "least_kept", cuts.least_kept_in_batch)


def draw(**keys):
    return Draw(SamplingParams(**keys), "", [0], 1, ())


@pytest.mark.parametrize(
    "keys",
    [
        *({"top_p": share} for share in (1e-9, 0.5, 0.99)),
        *({"top_k": count} for count in (1, 40, 700, 10**6)),
        *({"top_k": count, "top_p": 0.7} for count in (40, 700)),
        *({key: 0.4} for key in ("top_h", "min_p", "typical_p")),
        *({key: x} for key in ("epsilon_cutoff", "eta_cutoff") for x in (3e-4, 0.9)),
        {"top_k": 3000, "top_p": 0.95, "min_p": 1e-4, "typical_p": 0.8, "epsilon_cutoff": 1e-3},
    ],
    ids=str,
)
def test_cuts_keep_the_tokens_that_transformers_keeps(keys, either_search):
    # From flat to peaked.
    logits = torch.randn(4, 5000) * torch.tensor([[0.1], [1], [3], [8]])
    logits[:, ::7] = -torch.inf
    expected = logits.double()
    for key in (key for key in WARPERS if key in keys):
        expected = WARPERS[key](keys[key])(None, expected)
    params, probs = SamplingParams(**keys), logits.softmax(-1).to(DEVICE)
    for cut in cuts.cuts_of(params):
        cut(probs, [params] * len(probs))
    assert torch.equal(probs.cpu() > 0, expected.isfinite())


@pytest.mark.parametrize("keys", [{"top_p": 0.5}, {"top_k": 2}, {"top_k": 300}], ids=str)
def test_ties_at_a_cut_are_kept(keys, either_search):
    probs, params = torch.tensor([[4.0, *[2] * 500, *[1] * 99]]).to(DEVICE), SamplingParams(**keys)
    for cut in cuts.cuts_of(params):
        cut(probs, [params])
    assert probs.count_nonzero() == 501


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "keys", [{"temperature": 0}, {}, {"top_k": 300, "typical_p": 0.5}], ids=str
)
def test_a_row_that_is_not_finite_shows_it_and_harms_no_other(bad, keys, either_search):
    logits, draws = torch.randn(3, 5000).to(DEVICE), [draw(top_p=0.9, **keys)] * 3
    before = choose_tokens(logits, draws).tolist()
    logits[1, 77] = bad
    assert choose_tokens(logits, draws).tolist() == [before[0], 77, before[2]]


class Sizes(TorchDispatchMode):
    """Notes how many elements each operation makes."""

    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        assert "sort." not in str(operation)
        if not operation.is_view:
            self.made += [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        return result


def sizes(logits, draws):
    with Sizes() as seen:
        tokens = choose_tokens(logits, draws)
        list(score_tokens(logits, tokens, [each.params.logprobs for each in draws]))
    return seen.made


@pytest.mark.parametrize("other", [{"temperature": 0}, {"logprobs": 1}, {"top_k": 5}], ids=str)
@pytest.mark.parametrize(
    "heavy", [{"top_p": 0.9}, {"logprobs": 100}, {"repetition_penalty": 2}], ids=str
)
def test_one_rows_keys_cost_the_others_nothing(heavy, other):
    logits, others = torch.randn(33, 4096), [draw(**other)] * 32
    apart = sum(sizes(logits[:1], [draw(**heavy)])) + sum(sizes(logits[1:], others))
    assert sum(sizes(logits, [draw(**heavy), *others])) <= apart + 100


def test_temporaries_do_not_grow_with_the_batch():
    logits, draws = torch.randn(128, 2**15), [draw(top_p=0.9, logprobs=5, presence_penalty=1)] * 128
    assert max(sizes(logits, draws)) == max(sizes(logits[:32], draws[:32])) <= logits.numel() / 8


class Counted(list):
    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += len(found) if isinstance(index, slice) else 1
        return found

    def __iter__(self):
        return iter(self[:])


def test_penalties_read_each_token_a_bounded_number_of_times():
    keys = {"repetition_penalty": 1.1, "frequency_penalty": 1, "no_repeat_ngram_size": 3}
    token_ids, logits = Counted(range(100)), torch.randn(1, 100)
    own = Draw(SamplingParams(temperature=0, **keys), "", token_ids, 100, (), history=History())
    for _ in range(500):
        token_ids.append(int(choose_tokens(logits, [own])))
    assert len(token_ids) <= token_ids.num_read <= 3 * len(token_ids)


@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.9, 1])
def test_the_cpu_kernel_draws_the_token_that_torch_does(top_p, monkeypatch):
    logits = torch.randn(200, 1003) * torch.tensor([0.1, 1, 3, 8]).repeat(50)[:, None]
    logits[:, ::7], logits[::2, 100:200] = -torch.inf, logits[::2, 101:102]  # and ties
    params = SamplingParams(temperature=0.8, top_p=top_p)
    draws = [Draw(params, str(seed), [0], 1, ()) for seed in range(len(logits))]
    in_kernel = choose_tokens(logits, draws).tolist()
    monkeypatch.setattr("loraplex.sampling.sampler.is_only_top_p", lambda _: False)
    assert in_kernel == choose_tokens(logits, draws).tolist()
