"""The torch side of a check: calling the model with a file's inputs, and naming what it returns."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from loadguard.export.outputs import Outputs, flatten
from loadguard.report import LoadError

MOST_GUESSES = 24
REJECTIONS = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError, ArithmeticError)


class TorchRejects(Exception):
    """The model itself does not take these inputs."""


def _parameters(model: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if isinstance(function, torch.ScriptMethod | torch.jit.ScriptFunction):
        names = [argument.name for argument in function.schema.arguments if argument.name != "self"]
        return {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names}
    return dict(inspect.signature(function).parameters)


class Reference:
    """A module, one of its methods or a function. `binding` maps input names to keywords; the rest go by position."""

    def __init__(self, model: Callable[..., Any], output_names: Sequence[str] | None) -> None:
        self.model = model
        owner = getattr(model, "__self__", model)
        self.module = owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        self.output_names = output_names
        self.binding: dict[str, str] = {}
        self.keywords = [
            name
            for name, parameter in _parameters(model).items()
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        for name, tensor in self.module.named_parameters():
            if tensor.device.type != "cpu":
                # On a GPU, a probe that indexes past a table would ruin the device for the whole process.
                raise ValueError(f"check_onnx needs the model on the CPU, and {name} is on {tensor.device}")

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run as an exporter does. The flags are set directly, because an overridden train() may change weights."""
        training = [module for module in self.module.modules() if module.training]
        was_fused = torch.backends.mha.get_fastpath_enabled()
        try:
            for module in training:
                module.training = False
            torch.backends.mha.set_fastpath_enabled(False)  # it zeroes padded positions, and no export holds it
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)
            for module in training:
                module.training = True

    def bind(self, inputs: Mapping[str, torch.Tensor], input_map: Mapping[str, str]) -> Outputs:
        """Find the first way of passing `inputs` that the model accepts, and return its outputs."""
        errors = []
        for binding in self._bindings(list(inputs), input_map):
            self.binding = binding
            try:
                outputs = self.run(inputs)
            except TorchRejects as error:
                errors.append(error)
                continue
            if not outputs:
                raise ValueError("the model returned no tensor to compare")
            self.output_names = self.output_names or self._names_in_dict_mode(inputs, outputs)
            return self._named(outputs)
        raise ValueError(
            f"the model rejects the example inputs ({errors[0]}). It takes {', '.join(self.keywords) or 'no keywords'}"
            f"; `input_map` says which of those each of {', '.join(inputs)} is"
        ) from errors[0].__cause__

    def run(self, inputs: Mapping[str, torch.Tensor]) -> Outputs:
        # Clones, because a model may write to its inputs.
        args = [tensor.clone() for name, tensor in inputs.items() if name not in self.binding]
        kwargs = {keyword: inputs[name].clone() for name, keyword in self.binding.items()}
        try:
            result = self.model(*args, **kwargs)
        except LoadError:
            raise
        except REJECTIONS as error:
            raise TorchRejects(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}") from error
        return self._named(dict(flatten(result)))

    def _bindings(self, names: list[str], input_map: Mapping[str, str]) -> Iterator[dict[str, str]]:
        certain = {name: name for name in names if name in self.keywords and name not in input_map.values()}
        certain |= input_map
        unknown = [name for name in names if name not in certain]
        free = [keyword for keyword in self.keywords if keyword not in certain.values()]
        # The exporters name inputs in the order of the arguments, so that order comes first.
        for guess in itertools.islice(itertools.permutations(free, len(unknown)), MOST_GUESSES):
            yield certain | dict(zip(unknown, guess, strict=True))
        if unknown:
            yield certain | {name: name for name in unknown}  # **kwargs
            yield dict(input_map)  # *args

    def _named(self, outputs: Outputs) -> Outputs:
        if not self.output_names:
            return outputs
        if len(self.output_names) > len(outputs):
            raise ValueError(f"output_names has {len(self.output_names)} names for the model's {len(outputs)} outputs")
        names = [*self.output_names, *list(outputs)[len(self.output_names) :]]
        return dict(zip(names, outputs.values(), strict=True))

    def _names_in_dict_mode(self, inputs: Mapping[str, torch.Tensor], outputs: Outputs) -> list[str] | None:
        """open_clip's models return a tuple, and name the same values when their `output_dict` is set."""
        if vars(self.module).get("output_dict") is not False:
            return None
        self.module.output_dict = True
        try:
            named = self.run(inputs)
        except TorchRejects:
            return None
        finally:
            self.module.output_dict = False
        same = len(named) == len(outputs) and all(map(np.array_equal, named.values(), outputs.values()))
        return list(named) if same else None
