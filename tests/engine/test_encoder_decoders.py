"""T5 and BART take the usual generation requests, with adapters on both halves."""

import peft
import pytest

from loraplex import InvalidArgumentError, Request
from tests.support.engines import greedy, make_engine, run_staggered, step_until
from tests.support.tasks import (
    ENCODER_DECODERS,
    LENGTH,
    check_generation,
    lora,
    save_encoder_decoder,
    train,
    virtual,
)
from tests.support.tiny import random_prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TASK = "SEQ_2_SEQ_LM"


@pytest.fixture(scope="module", params=ENCODER_DECODERS)
def served(request, tmp_path_factory):
    tiny = save_encoder_decoder(tmp_path_factory.mktemp("pair"), request.param)
    configs = {"all": lora(TASK), "dora": lora(TASK, None, use_dora=True)}
    configs |= {"ia3": peft.IA3Config(task_type=TASK), **virtual(TASK)}
    names = [train(tiny, name, config) for name, config in configs.items()]
    with make_engine(tiny, max_batch_tokens=32) as engine:
        yield tiny, engine, names


def test_a_mixed_batch_equals_peft(served):
    tiny, engine, names = served
    requests = [greedy(random_prompt(n), name, 6) for n in (40, 2) for name in [*names, None]]
    for request, update in zip(requests, run_staggered(engine, requests, 1), strict=True):
        assert update.error is None
        check_generation(tiny, request.adapter, TASK, request.input_ids, update.outputs[0])
        assert update.outputs[0].num_input_tokens == len(request.input_ids)
    assert engine.info()["kv_pages"] == 0


def test_a_stream_adds_up_to_the_whole_answer(served):
    tiny, engine, _ = served
    sampling = {"temperature": 0, "max_tokens": 9, "repetition_penalty": 3.0, "ignore_eos": True}
    ((whole,),) = engine.generate([Request(text="the fox", adapter="all", sampling=sampling)])
    engine.submit(Request(text="the fox", adapter="all", sampling=sampling, stream=True))
    updates = step_until(engine, lambda updates: any(own.final for own in updates))
    assert len(updates) == 9
    assert "".join(own.outputs[0].text for own in updates) == whole.text
    assert whole.text == tiny.tokenizer.decode(whole.token_ids, skip_special_tokens=True)


def test_a_source_over_the_context_is_refused_or_cut(tmp_path):
    tiny, prompt = save_encoder_decoder(tmp_path, "bart"), random_prompt(LENGTH + 1)
    with make_engine(tiny) as engine:
        with pytest.raises(InvalidArgumentError, match=f"at most {LENGTH}.*set truncate"):
            engine.generate([greedy(prompt)])
        ((answer,),) = engine.generate([greedy(prompt, max_tokens=20, truncate=True)])
    check_generation(tiny, None, TASK, prompt[:LENGTH], answer)
