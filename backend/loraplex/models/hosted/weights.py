"""A hosted model's matrices, by module. They stay in the checkpoint's files until they are packed.

transformers loads only the rest of the model, so that no copy of all the weights is ever made.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from loraplex.layers.coded import Matrix, dense
from loraplex.layers.modules import ExpertBank, Module
from loraplex.models.hosted.inventory import matrix_of, stack_of
from loraplex.models.hosted.sources import Sources
from loraplex.models.protocol import BaseWeights, StoredTensors
from loraplex.models.skeleton import load_state, placeholder
from loraplex.models.spec import ModelSpec
from loraplex.runtime.errors import InvalidArgumentError

Reader = Callable[[], Matrix]


class HostedWeights:
    """A `BaseWeights`. Safe to read from any thread, once `load` has returned."""

    def __init__(
        self, skeleton: Any, spec: ModelSpec, stored: StoredTensors, by_name: BaseWeights
    ) -> None:
        self._skeleton, self._spec, self._stored = skeleton, spec, stored
        self.sources = Sources(skeleton, stored)
        self._matrices: dict[str, Reader] = {}
        self._biases: dict[str, torch.Tensor | None] = {}
        self._by_name, self.is_tied = by_name, False

    def load(self, dtype: torch.dtype) -> Any:
        """Returns the model, with placeholders for its matrices and its idle parts."""
        spec, shapes = self._spec, self._skeleton.state_dict()
        matrices = {f"{module.name}.weight" for module in spec.modules if module.kind == "linear"}
        matrices |= {f"{bank.name}.{key}" for bank in spec.experts for key in bank.parameters}
        idle = tuple(f"{name}." for name in spec.idle_parts)
        modules = dict(self._skeleton.named_modules())
        # transformers passes over unknown tensors. These would be a module's scales, as in AWQ.
        if stray := [n for n in self.sources.unplaced if n.rpartition(".")[0] in modules]:
            raise InvalidArgumentError(
                f"the model's weights quantise or scale {stray[0].removesuffix('.weight')}, which "
                "has no matrix. That is not implemented"
            )
        left = {name for name in shapes if name.startswith(idle)}
        state: dict[str, torch.Tensor] = {}
        for names, keys in self.sources.groups():
            if matrices.issuperset(names):
                left.update(names)
            elif not left.issuperset(names):
                own = shapes[names[0]].shape if names[0] in self.sources.renamed else ()
                state |= {key: self._stored.read(key, *own) for key in keys}
        state |= {self.sources.renamed.get(n, n): placeholder(shapes[n], dtype) for n in left}
        model = load_state(self._skeleton, state, dtype)

        table = model.get_input_embeddings().weight
        self.is_tied = not spec.generates or table is model.get_output_embeddings().weight
        if any(model.get_submodule(name).weight is not table for name in spec.embedding_copies):
            raise InvalidArgumentError("the model's two halves have different embeddings")
        for module in spec.own_modules:
            if module.kind != "expert":
                own = model.get_submodule(module.name)
                self._matrices[module.name] = self._find_matrix(module, own, left)
                self._biases[module.name] = getattr(own, "bias", None)
        if not spec.generates:
            self._matrices[spec.head.name] = self._matrices[spec.embedding.name]
            self._biases[spec.head.name] = None
        for bank in spec.experts:
            for module, matrix, bias in self._find_experts(bank, model, left):
                self._matrices[module.name], self._biases[module.name] = matrix, bias
        return model

    def matrix(self, module: Module) -> Matrix:
        return self._matrices[module.name]()

    def weight(self, module: Module) -> torch.Tensor:
        return dense(self.matrix(module))

    def bias(self, module: Module) -> torch.Tensor | None:
        bias = self._biases[module.name]
        return None if bias is None else bias.cpu()

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self._by_name.read(name, *shape)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def _find_matrix(self, module: Module, own: Any, left: set[str]) -> Reader:
        name, spec = f"{module.name}.weight", self._spec
        if module.kind != "linear" and self.is_tied and name not in self.sources.renamed:
            name = f"{(spec.head if module is spec.embedding else spec.embedding).name}.weight"
        if key := self.sources.renamed.get(name):
            shape = matrix_of(own).shape
            return partial(self._stored.matrix, key, *shape, transposed=module.transposed)
        if name not in left:  # it is tied to another, or shares a tensor with something else
            kept = matrix_of(own).detach()
            return lambda: kept
        read = partial(self._converted, name)
        return (lambda: read().T) if module.transposed else read

    def _find_experts(
        self, bank: ExpertBank, model: Any, left: set[str]
    ) -> Iterator[tuple[Module, Reader, torch.Tensor | None]]:
        experts = model.get_submodule(bank.name)
        for parameter, modules in zip(bank.parameters, (bank.ups, bank.downs), strict=True):
            name, each = f"{bank.name}.{parameter}", len(modules) // bank.size
            keys = self.sources.expert_keys(name)
            biases = getattr(experts, f"{parameter}_bias") if modules[0].has_bias else None
            if keys and {*map(len, keys)} != {bank.size}:
                raise InvalidArgumentError(
                    f"the model's weights do not have {bank.size} experts for {name}. "
                    "Check that config.json and the weights are of one model"
                )
            kept = None if name in left else stack_of(experts, parameter).detach()
            for index, module in enumerate(modules):
                (expert, part), width = divmod(index, each), module.out_features
                rows = slice(part * width, (part + 1) * width)
                shape = (bank.size, each * width, module.in_features)
                read: Reader
                if keys and len(keys) == each:
                    read = partial(self._stored.matrix, keys[part][expert], width, shape[2])
                elif kept is not None:
                    read = partial(kept.__getitem__, (expert, rows))
                else:
                    read = partial(self._of_stack, name, shape, experts.is_transposed, expert, rows)
                yield module, read, None if biases is None else biases[expert, rows]

    def _of_stack(
        self, name: str, shape: tuple[int, int, int], transposed: bool, expert: int, rows: slice
    ) -> Matrix:
        if key := self.sources.renamed.get(name):
            return self._stored.expert(key, expert, *shape, transposed=transposed)[rows, :]
        matrix = self._converted(name)[expert]
        return (matrix.T if transposed else matrix)[rows]

    def _converted(self, name: str) -> torch.Tensor:
        tensor, shape = self.sources.converted(name), self._skeleton.get_parameter(name).shape
        if tensor.shape != shape or not tensor.is_floating_point():
            raise InvalidArgumentError(
                f"the model's {name} is {list(tensor.shape)} in {tensor.dtype}, but its config "
                f"implies {list(shape)} in floating point"
            )
        return tensor
