"""PEFT's methods. Each has a module here, which turns its tensors into deltas and gains."""

from loraplex.adapters.peft.methods.interface import Method
from loraplex.adapters.peft.methods.lora import Lora

METHODS: dict[str, type[Method]] = {"LORA": Lora}  # by peft_type
