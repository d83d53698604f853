"""The glue to Triton's Python backend: tensors in, responses out."""
