"""Reads an adapter's method and task, and refuses those that are not implemented."""

import re
from typing import Annotated

from pydantic import Field, StrictStr

from loraplex.adapters.peft.methods import METHODS, UNSERVED
from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.options import MERGE, OBJECT, Options
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import Rule

_METHOD_NAME = Rule(
    Annotated[StrictStr, Field(pattern="^[A-Za-z_][A-Za-z0-9_]*$")], "a name such as LORA"
)
# PEFT generates from a causal model under either.
GENERATING_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")
READING_TASKS = ("FEATURE_EXTRACTION", "SEQ_CLS", "TOKEN_CLS")
# Early PEFT took any string, so files hold such names as CASUAL_LM.
_MEANS_GENERATION = re.compile(r"(?<!MASKED_)(?<!\bM)LM|CAUSAL|GENERAT|(2|TO)_?(SEQ|TEXT)")
# The task of an adapter that names none, by the class that it was trained on.
_CLASSES = {
    r"ForSequenceClassification$": "SEQ_CLS",
    r"ForTokenClassification$": "TOKEN_CLS",
    r"ForQuestionAnswering$": "QUESTION_ANS",
    r"(?<!Head)(?<!Heads)Model$": "FEATURE_EXTRACTION",
}
_IF_IT_GENERATES = 'If it was trained to generate, set task_type to "CAUSAL_LM" in its config'


def read_method(options: Options) -> Method:
    kind = options.take("peft_type", _METHOD_NAME)
    if kind is None:
        raise InvalidArgumentError(
            "adapter_config.json has no peft_type, so it is not an adapter's config. "
            "Copy the one that PEFT or mlx-lm saved"
        )
    if (method := METHODS.get(kind.upper())) is None:
        reason, can_merge = UNSERVED.get(kind.upper(), ("it is unknown", True))
        raise InvalidArgumentError(
            f"its peft_type is {shown(kind)}, which is not served, because {reason}. "
            + (MERGE if can_merge else "Run it with PEFT")
        )
    own = method.from_options(options)
    options.ignore("init_weights", *method.IGNORED)
    return own


def read_task(options: Options) -> str | None:
    task = options.text("task_type")
    # PEFT saves this in place of a task, to say which class to load.
    origin = options.take("auto_mapping", OBJECT, {})
    if not task and str(origin.get("parent_library")).startswith("transformers."):
        name = str(origin.get("base_model_class"))
        task = next((own for ending, own in _CLASSES.items() if re.search(ending, name)), None)
    if not task or task in GENERATING_TASKS:
        return task or None
    if task.upper() in READING_TASKS:
        return task.upper()
    if task.upper() == "QUESTION_ANS":
        raise InvalidArgumentError(
            "it was trained to mark answers in a text (QUESTION_ANS), which is not implemented. "
            f"Run it with PEFT. {_IF_IT_GENERATES}"
        )
    if not _MEANS_GENERATION.search(task.upper()):
        raise InvalidArgumentError(
            f"its task_type {shown(task)} is unknown to PEFT too. {_IF_IT_GENERATES}"
        )
    options.warnings.append(f"its task_type {shown(task)} is unknown, and is taken as unset")
    return None
