"""Refuses a PEFT adapter that is no LoRA, generates no text, or needs altered base weights."""

import re

from loraplex.adapters.peft.options import MERGE, Options
from loraplex.runtime.errors import InvalidArgumentError, shown

# These add tokens or route among adapters, so no merged model equals them.
_UNMERGEABLE = re.compile(r"PROMPT|PREFIX|P_TUNING|^(CPT|CARTRIDGE|POLY|XLORA)$")
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora", "mica")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
# PEFT generates from a causal model under either.
GENERATING_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
OTHER_TASKS = {
    "FEATURE_EXTRACTION": "make embeddings",
    "QUESTION_ANS": "mark answers in a text",
    "SEQ_CLS": "classify texts",
    "TOKEN_CLS": "classify tokens",
}
# Early PEFT took any string, so files hold such names as CASUAL_LM.
_MEANS_GENERATION = re.compile(r"(?<!MASKED_)(?<!\bM)LM|CAUSAL|GENERAT|(2|TO)_?(SEQ|TEXT)")
# transformers' classes with no language-model head, such as LlamaModel.
_HEADLESS = re.compile(r"(?<!Head)(?<!Heads)Model$|Classification$|ForQuestionAnswering$")
_IF_IT_GENERATES = 'If it was trained to generate, set task_type to "CAUSAL_LM" in its config'


def check_method(options: Options) -> None:
    kind = options.take("peft_type", _is_method, "a name such as LORA")
    if kind is None:
        raise InvalidArgumentError(
            "adapter_config.json has no peft_type, so it is not an adapter's config. "
            "Copy the one that PEFT or mlx-lm saved"
        )
    if kind.upper() != "LORA":
        remedy = "Run it with PEFT" if _UNMERGEABLE.search(kind) else MERGE
        raise InvalidArgumentError(f"its peft_type is {shown(kind)}, not 'LORA'. {remedy}")


def _is_method(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isidentifier()


def read_task(options: Options) -> str | None:
    task = options.text("task_type")
    # PEFT saves this in place of a task, to say which class to load.
    origin = options.take("auto_mapping", lambda x: isinstance(x, dict), "an object", {})
    if not task:
        name, library = str(origin.get("base_model_class")), str(origin.get("parent_library"))
        if library.startswith("transformers.") and _HEADLESS.search(name):
            raise InvalidArgumentError(
                f"it has no task_type and was trained on a {name[:80]}, which generates no text. "
                f"Run it with PEFT. {_IF_IT_GENERATES}"
            )
    elif purpose := OTHER_TASKS.get(task.upper()):
        raise InvalidArgumentError(
            f"its task_type is {task}, so it was trained to {purpose}, and generates no text. "
            f"Run it with PEFT. {_IF_IT_GENERATES}"
        )
    elif task not in GENERATING_TASKS:
        if not _MEANS_GENERATION.search(task.upper()):
            raise InvalidArgumentError(
                f"its task_type {shown(task)} is unknown to PEFT too. {_IF_IT_GENERATES}"
            )
        options.warnings.append(f"its task_type {shown(task)} is unknown, and is taken as unset")
    return task


def check_initialisation(options: Options) -> None:
    init = options.take("init_lora_weights", lambda x: isinstance(x, str | bool), "a name", True)
    name = init.lower() if isinstance(init, str) else init
    if name in _PLAIN_INITS:
        return
    if name.startswith(_CONVERTIBLE_INITS):
        cause = (
            "so it was trained on altered base weights. To convert it, save it with "
            f"path_initial_model_for_weight_conversion. Or: {MERGE.lower()}"
        )
    elif name == "loftq":
        cause = f"so it was trained on altered base weights. {MERGE}"
    else:
        cause = (
            "which is unknown and may have altered the base weights. "
            f"If it did not, set it to true. If it did: {MERGE.lower()}"
        )
    raise InvalidArgumentError(f"its init_lora_weights is {shown(init)}, {cause}")
