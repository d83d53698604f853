"""Serves transformers' own model classes, with our kernels put inside them.

inventory.py lists a model's modules, and stand_ins.py hands their calls to our layers. packed.py
and by_sequence.py are the two ways to run a step. builder.py loads the model and, by comparison.py,
picks the fastest way that agrees with its plain forward pass.
"""
