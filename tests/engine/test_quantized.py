"""A quantised checkpoint gives PEFT's answers on its unpacked weights, or is refused by name."""

import functools
import gc
import json
import shutil
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

from loraplex import InvalidArgumentError
from loraplex.layers.coded import Coded
from loraplex.loading.nf4 import to_nf4
from tests.support import quantized
from tests.support.engines import check_staggered, greedy, make_engine
from tests.support.folders import edit_json
from tests.support.judge import Judge
from tests.support.quantized import FORMATS, is_projection, quantise
from tests.support.tiny import Tiny, random_prompt, save_adapter, save_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "olmo2": {},  # which is hosted
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS | {"intermediate_size": 64, "sliding_window": 21},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def make(kind):
        root = tmp_path_factory.mktemp(kind)
        tiny = Tiny(root / "model", root / "adapters")
        save_model(tiny.model, kind, SIZES | MODELS[kind], torch.bfloat16)
        is_mixture = "num_local_experts" in MODELS[kind]
        targets = ATTENTION if is_mixture else "all-linear"
        save_adapter(
            tiny.adapters / "dora", tiny.model, {"target_modules": targets, "use_dora": True}
        )
        save_adapter(
            tiny.adapters / "lora",
            tiny.model,
            {"target_modules": targets} | STACKS if is_mixture else {"target_modules": targets},
        )
        return tiny

    return make


def check_mixed(tiny, tokens=4, **settings):
    """Returns the engine's `info`."""
    names = ("lora", None, "dora")
    requests = [greedy(random_prompt(9 + 8 * i), name, tokens) for i, name in enumerate(names)]
    with make_engine(tiny, **settings) as engine:
        check_staggered(engine, tiny.judge, requests, gap=1)
        return engine.info()


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_equals_its_judge(plain, tmp_path, name, kind):
    info = check_mixed(quantise(plain(kind), tmp_path, FORMATS[name]))
    assert (info["model_impl"] == "native") == (kind == "llama")
    assert info["weight_format"]


def test_the_judge_tells_rounded_weights_from_plain_ones(plain, tmp_path):
    tiny = quantise(plain("llama"), tmp_path, FORMATS["gptq"])
    tiny.judge = plain("llama").judge
    with pytest.raises(AssertionError):
        check_mixed(tiny)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("kind", "name"),
    [("llama", "gptq, activation order"), ("llama", "nf4"), ("mixtral", "fp8, blocks")],
)
def test_on_two_ranks(plain, tmp_path, kind, name):
    check_mixed(quantise(plain(kind), tmp_path, FORMATS[name]), tensor_parallel=2)


def test_mxfp4_experts(plain, tmp_path):
    def is_stack(key, _):
        return key.endswith(("experts.gate_up_proj", "experts.down_proj"))

    check_mixed(quantise(plain("gpt_oss"), tmp_path, quantized.mxfp4, is_stack))


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_mlx_also_rounds_the_embedding_and_the_head(plain, tmp_path, kind):
    check_mixed(quantise(plain(kind), tmp_path, quantized.mlx, lambda _, x: x.ndim == 2))


def test_a_checkpoint_that_transformers_saved_with_some_layers_left_plain(plain, tmp_path):
    """As Unsloth's are. Here q, k and v of one layer are not stored alike."""
    functional = pytest.importorskip("bitsandbytes.functional")
    source, skipped = (
        plain("llama"),
        ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"],
    )
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=skipped,
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(source.model, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder := shutil.copytree(source.model, tmp_path / "model"))
    judge, rounded = load(source.model, dtype=torch.float32), 0
    for name, parameter in model.named_parameters():
        if state := getattr(parameter, "quant_state", None):
            judge.get_parameter(name).data = functional.dequantize_4bit(
                parameter.data, state
            ).float()
            rounded += 1
    assert rounded == 10
    judge.save_pretrained(tmp_path / "unpacked")
    tiny = Tiny(folder, source.adapters)
    tiny.judge = Judge(tmp_path / "unpacked", source.adapters)
    check_mixed(tiny)


@pytest.mark.parametrize("shape", [(96, 128), (50, 72), (7, 9)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_nf4_rounds_as_bitsandbytes_does(shape, dtype):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight[1] = 0
    _, expected, _ = quantized.bnb_4bit(weight, dtype=torch.float32)
    assert torch.equal(to_nf4(weight, double=False).dense(), expected)


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
@pytest.mark.parametrize("quantize", ["nf4", "nf4-double"])
def test_quantize_nf4_equals_peft_on_what_bitsandbytes_makes(
    plain, tmp_path, monkeypatch, kind, quantize
):
    # Its CPU kernel finds a scale's code in a coarse table. Like CUDA's, its generic one is exact.
    pytest.importorskip("bitsandbytes")
    operator, keys = torch.ops.bitsandbytes.quantize_blockwise, torch.DispatchKeySet
    generic = partial(operator.default.redispatch, keys(torch.DispatchKey.IPU))
    monkeypatch.setattr(operator, "default", generic)
    write = partial(quantized.bnb_4bit, double=quantize != "nf4", dtype=torch.float32)
    tiny = Tiny(plain(kind).model, plain(kind).adapters)
    tiny.judge = quantise(plain(kind), tmp_path, write).judge
    check_mixed(tiny, quantize=quantize)


@pytest.mark.parametrize("name", ["nf4", "gptq, activation order", "awq", "mlx"])
def test_four_bit_matrices_stay_packed(plain, tmp_path, name):
    tiny = quantise(
        plain("llama"),
        tmp_path,
        FORMATS[name] if "order" not in name else partial(quantized.gptq, ordered=True, size=64),
    )
    tensors = safetensors.torch.load_file(plain("llama").model / "model.safetensors")
    dense = sum(x.nbytes for key, x in tensors.items() if is_projection(key, x))
    sizes = []
    for own in (plain("llama"), tiny):
        with make_engine(own, dtype="auto", kernels="cpu") as engine:
            sizes.append(engine.info()["ranks"][0]["weight_bytes"])
    assert 0.25 < (sizes[1] - sizes[0] + dense) / dense <= 0.32


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_loading_holds_few_unpacked_matrices_at_once(plain, tmp_path, monkeypatch, kind):
    tiny, real, most = quantise(plain(kind), tmp_path, FORMATS["awq"]), Coded.dense, [0]
    alive = torch.utils.weak.WeakIdKeyDictionary()

    def dense(matrix):
        alive[(result := real(matrix)).untyped_storage()] = None
        most[0] = max(most[0], len(alive))
        return result

    monkeypatch.setattr(Coded, "dense", dense)
    make_engine(tiny, kernels="cpu").close()
    gc.collect()
    assert 0 < most[0] <= 3
    assert not alive


def replace_tensors(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {key: x.clone() for key, x in tensors.items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


STEM = "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize(
    ("name", "ending", "change", "message"),
    [
        ("nf4", ".weight.absmax", None, "absmax is missing"),
        ("nf4", ".weight", lambda x: x[:-1], r"is \[128, 192\] in 12287 bytes"),
        ("nf4", ".weight.quant_state.bitsandbytes__nf4", lambda x: x[:-9], "Invalid JSON"),
        ("bitsandbytes int8", ".weight_format", lambda x: x + 2, "layout for one kind of GPU"),
        ("gptq", ".scales", lambda x: x / 0, "scales holds NaN or infinity"),
        ("gptq", ".g_idx", lambda x: x + 1, "names a group that has no scale"),
        ("gptq, activation order", ".g_idx", None, "g_idx is missing"),
        ("awq", ".qweight", lambda x: x.T.contiguous(), r"qweight is \[16, 192\]"),
        ("compressed int4, zero points", ".weight_zero_point", None, "zero_point is missing"),
        ("fp8, blocks", ".weight_scale_inv", None, "float8_e4m3fn: not implemented without"),
        (
            "fp8, blocks",
            ".weight_scale_inv",
            lambda x: x[:, :2].clone(),
            "2 scales for 192 weights",
        ),
        ("fp8, blocks", ".weight", lambda x: (x.float() * torch.nan).to(x.dtype), "holds NaN"),
        ("mlx", ".biases", None, "biases is missing"),
    ],
)
def test_a_damaged_checkpoint_is_refused(plain, tmp_path, name, ending, change, message):
    tiny = quantise(plain("llama"), tmp_path, FORMATS[name], lambda key, _: key == f"{STEM}.weight")

    def damage(tensors):
        tensor = tensors.pop(STEM + ending)
        tensors.update({STEM + ending: change(tensor)} if change else {})

    replace_tensors(tiny.model, damage)
    with pytest.raises(InvalidArgumentError, match=message) as caught:
        make_engine(tiny)
    assert STEM in str(caught.value)


_FOUR_BIT_FLOATS = {"all": {"weights": {"type": "float", "num_bits": 4}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "'hqq', which is not implemented"),
        ({"quant_method": "gptq", "bits": 3}, "bits to 3"),
        ({"quant_method": "gptq", "dynamic": {".*": {"bits": 2}}}, "bits to 2"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        (
            {"quant_method": "compressed-tensors", "config_groups": _FOUR_BIT_FLOATS},
            "num_bits to 4",
        ),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ("awq", "'awq', which is not implemented"),
    ],
)
def test_a_variant_is_refused_by_name_from_its_config_alone(plain, tmp_path, config, message):
    shutil.copy(plain("llama").model / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(InvalidArgumentError, match=message):
        make_engine(Tiny(tmp_path, None))


def test_scales_on_an_activation_are_refused_and_not_dropped(plain, tmp_path):
    tiny = quantise(plain("olmo2"), tmp_path, FORMATS["awq"])
    key = "model.layers.0.mlp.act_fn.scales"
    replace_tensors(tiny.model, lambda tensors: tensors.update({key: torch.ones(192)}))
    with pytest.raises(InvalidArgumentError, match=r"layers\.0\.mlp\.act_fn"):
        make_engine(tiny)


def test_as_autogptq_saved_it_with_blank_biases_and_a_config_apart(plain, tmp_path):
    tiny = quantise(plain("llama"), tmp_path, FORMATS["gptq"])
    config = json.loads((tiny.model / "config.json").read_text())["quantization_config"]
    (tiny.model / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_json(tiny.model / "config.json", quantization_config=None)
    replace_tensors(tiny.model, lambda own: own.update({f"{STEM}.bias": torch.zeros(128)}))
    assert check_mixed(tiny)["weight_format"] == config["quant_method"]
    with pytest.raises(InvalidArgumentError, match="quantised already"):
        make_engine(tiny, quantize="nf4")


@pytest.mark.parametrize(("dtype", "share", "gap"), [("bfloat16", 2, 0.05), ("fp8", 4, 0.6)])
@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_narrow_kv_cache_takes_less_and_strays_little(plain, kind, dtype, share, gap):
    sizes, scores, prompt = [], [], random_prompt(40)
    for choice in ("auto", dtype):
        with make_engine(plain(kind), kv_cache_dtype=choice) as engine:
            ((output,),) = engine.generate([greedy(prompt, "lora", 1, prompt_logprobs=0)])
            pairs = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
            scores.append(torch.tensor([entry[token]["logprob"] for entry, token in pairs]))
            sizes.append(engine.info()["page_bytes"])
    assert sizes[0] == share * sizes[1]
    assert 0 < (scores[0] - scores[1]).abs().mean() < gap
