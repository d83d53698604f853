"""Edits to saved models and adapters."""

import json

import safetensors.torch


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    """`change` alters the dict in place."""
    tensors = safetensors.torch.load(path.read_bytes())
    change(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def edit_config(adapter, **changes):
    edit_json(adapter / "adapter_config.json", **changes)


def edit_weights(adapter, change):
    edit_tensors(adapter / "adapter_model.safetensors", change)
