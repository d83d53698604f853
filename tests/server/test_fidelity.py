"""Through the real server, staggered mixed batches equal PEFT."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers

from loraplex.launch.cli import main
from loraplex.loading.download import locate_model
from tests.support.judge import Judge
from tests.support.server import LORAPLEX, Server
from tests.support.tiny import FAMILIES, Tiny, random_prompt, save_adapter
from tests.support.traffic import check_mixed_traffic

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# tests/engine runs every family. Through Triton, each costs another engine process.
ALWAYS = "gemma3"

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "families",
    [
        [ALWAYS],
        pytest.param([name for name in FAMILIES if name != ALWAYS], marks=pytest.mark.sweep),
    ],
    ids=[ALWAYS, "the others"],
)
def test_each_family(zoo, tmp_path, families):
    for name in families:
        paths = [str(zoo[name].model), "--adapters", str(zoo[name].adapters), "-o", str(tmp_path)]
        flags = ["--name", name, "--device", "cpu", "--threads", "1", "--max-batch-tokens", "40"]
        assert main(["init", *paths, *flags]) == 0
    names = ["full", "q-v", None, "full", "team/mlp", "wide"]
    lengths = [3, 47, 17, 100, 1, 32]
    requests = [(n, random_prompt(k), 300 - k) for n, k in zip(names, lengths, strict=True)]
    with Server.stock(tmp_path, families) as server:
        for name in families:
            check_mixed_traffic(server, zoo[name].judge, requests, 2, model=name)


def test_smollm2_from_the_checked_in_repository():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    chat = [{"role": "user", "content": "What is a black hole?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    story = tokenizer.encode("The keeper climbed the stairs and lit the lamp. " * 55)
    requests = [("pirate", prompt, 50), ("json", story, 20), (None, prompt, 30)]
    requests += [("newsflash", prompt, 30), ("pirate", story[:9], 10)]
    with Server.stock("model_repository") as server, server.client() as client:
        if client.info()["device"] != "cpu":
            pytest.skip("the tolerance is for fp32, and a GPU serves this model in bf16")
        for name in ("json", "newsflash"):  # or one might still be loading when the others end
            client.generate([5], name, max_tokens=1)
        check_mixed_traffic(server, Judge(SMOLLM2, Path("examples/adapters")), requests, 3)
        assert client.info()["most_adapters_in_a_step"] == 3
        answer = client.generate(chat, "json", temperature=0)
    assert (answer.finish_reason, answer.num_input_tokens) == ("stop", len(prompt))
    assert set(json.loads(answer.text)) == {"topic", "answer", "keywords"}


_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "r": 2}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EleutherAI/pythia-160m", {"target_modules": "all-linear"}),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", _EXPERTS | {"target_modules": ["v_proj"]}),
    ],
    ids=["pythia", "granite"],
)
def test_a_published_model_that_is_hosted(tmp_path, name, options):
    tiny = Tiny(locate_model(name), tmp_path)
    save_adapter(tmp_path / "own", tiny.model, options | {"lora_alpha": 0.1})
    story = tiny.tokenizer.encode("The keeper climbed the stairs and lit the lamp. " * 4)
    requests = [("own", story, 12), (None, story[:20], 12), ("own", story[:7], 12)]
    with Server.serve(tiny, "--device=cpu", "--memory=256MiB", "--max-batch-tokens=32") as server:
        assert "(transformers, packed). Try:" in server.log
        check_mixed_traffic(server, tiny.judge, requests, 1)


@pytest.mark.sweep
def test_a_qlora_is_served_on_its_own_base_with_nothing_else_said(tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    load, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained,
        transformers.AutoTokenizer.from_pretrained(SMOLLM2),
    )
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    for part in (load(SMOLLM2, quantization_config=config, device_map="cpu"), tokenizer):
        part.save_pretrained(tmp_path / "base-bnb-4bit")
    base, judge = (
        load(tmp_path / "base-bnb-4bit", device_map="cpu"),
        load(SMOLLM2, dtype=torch.float32),
    )
    for name, parameter in base.named_parameters():
        if state := getattr(parameter, "quant_state", None):
            judge.get_parameter(name).data = dequantize_4bit(parameter.data, state).float()
    judge.save_pretrained(tmp_path / "unpacked")

    torch.manual_seed(0)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).train()
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
    prompt, answer = map(tokenizer.encode, ("The keeper's password is", " purple walrus nine"))
    tokens = torch.tensor([prompt + answer])
    for _ in range(12):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path / "adapters" / "keeper")

    command = [*LORAPLEX, "serve", "--adapters", tmp_path / "adapters"]
    with Server(command) as server, server.client() as client:
        assert "with bitsandbytes weights" in server.log
        assert (
            client.generate(prompt, "keeper", temperature=0, max_tokens=len(answer)).token_ids
            == answer
        )
        if client.info()["device"] == "cpu":
            requests = [("keeper", prompt, 12), (None, prompt, 12)]
            check_mixed_traffic(
                server, Judge(tmp_path / "unpacked", tmp_path / "adapters"), requests, 1
            )
