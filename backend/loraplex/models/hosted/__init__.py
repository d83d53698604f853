"""Serves transformers' own model classes, with our kernels put inside them.

inventory.py lists a model's modules, weights.py finds their matrices in the checkpoint, and
stand_ins.py hands their calls to our layers. builder.py does those in turn. packed.py and
by_sequence.py are the two ways to run a step, and traced.py runs the packed way without Python.
ways.py picks the fastest that agrees with the model's plain forward pass, by comparison.py.
"""
