"""Reads an adapter's method and task, and refuses those that are not implemented."""

import re
from typing import Annotated

from pydantic import Field, StrictStr

from loraplex.adapters.peft.methods import METHODS
from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.options import MERGE, OBJECT, Options
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import Rule

_METHOD_NAME = Rule(
    Annotated[StrictStr, Field(pattern="^[A-Za-z_][A-Za-z0-9_]*$")], "a name such as LORA"
)
# These add tokens or route among adapters, so no merged model equals them.
_UNMERGEABLE = re.compile(r"PROMPT|PREFIX|P_TUNING|^(CPT|CARTRIDGE|POLY|XLORA)$")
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


def read_method(options: Options) -> Method:
    kind = options.take("peft_type", _METHOD_NAME)
    if kind is None:
        raise InvalidArgumentError(
            "adapter_config.json has no peft_type, so it is not an adapter's config. "
            "Copy the one that PEFT or mlx-lm saved"
        )
    if kind.upper() not in METHODS:
        known = " or ".join(map(repr, METHODS))
        remedy = "Run it with PEFT" if _UNMERGEABLE.search(kind) else MERGE
        raise InvalidArgumentError(f"its peft_type is {shown(kind)}, not {known}. {remedy}")
    return METHODS[kind.upper()].from_options(options)


def read_task(options: Options) -> str | None:
    task = options.text("task_type")
    # PEFT saves this in place of a task, to say which class to load.
    origin = options.take("auto_mapping", OBJECT, {})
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
