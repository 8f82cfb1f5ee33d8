"""The differences between a loaded model and its eager reference. Shares no code with loadguard."""

import numpy
import torch
from torch import Tensor, nn

from benchmarks.sweep.hollow import ends, is_drawn, is_hollow

_TORCH_STATE = frozenset(vars(nn.Module()))


def contents(model):
    """Every tensor and float that a model holds, by name. Floats matter because constructors read them off tensors."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        # weight_norm and spectral_norm set their attribute anew before each forward.
        recomputed = {getattr(hook, "name", None) for hook in module._forward_pre_hooks.values()}
        own = {key: value for key, value in vars(module).items() if key not in _TORCH_STATE and key not in recomputed}
        for key, value in {**module._parameters, **module._buffers, **own}.items():
            _collect(found, f"{path}.{key}".lstrip("."), value, depth=4)
    return found


def _collect(found, name, value, depth):
    if isinstance(value, (Tensor, float)):
        found[name] = value
    elif depth and isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _collect(found, f"{name}[{key}]", item, depth - 1)
    elif depth and not callable(value):
        for key, item in getattr(value, "__dict__", {}).items():
            if isinstance(item, Tensor):
                found[f"{name}.{key}"] = item


def same_bits(a, b):
    return numpy.array_equal(_bits(a), _bits(b))


def _bits(tensor):
    flat = tensor.detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


class Reference:
    def __init__(self, model):
        self.model = model
        self.state = model.state_dict()
        self.contents = contents(model)

    def differences(self, model):
        have, first_names, found = contents(model), {}, []
        for name, wanted in self.contents.items():
            if isinstance(wanted, float):
                fault = None if repr(have.get(name)) == repr(wanted) else "is another number"
            else:
                first = first_names.setdefault(id(wanted), name)
                fault = self._fault(name, have.get(name), wanted)
                if fault is None and isinstance(wanted, nn.Parameter) and have[name] is not have.get(first):
                    fault = f"is not tied to {first}"
            if fault:
                found.append(f"{name} {fault}")
        return found

    def _fault(self, name, tensor, wanted):
        if not isinstance(tensor, Tensor):
            return "is absent"
        if tensor.is_meta:
            return "is on meta"
        if (tensor.dtype, tensor.shape) != (wanted.dtype, wanted.shape):
            return f"is {tensor.dtype} {tuple(tensor.shape)}"
        if is_drawn(wanted) and name not in self.state and not isinstance(wanted, nn.Parameter):
            is_spoilt = tensor.numel() and any(end.eq(0xA5).all() for end in ends(tensor))
            return "was never drawn" if is_spoilt or tensor.isnan().any() else None
        if is_hollow(wanted):
            return None if all(map(torch.equal, ends(tensor), ends(wanted))) else "differs"
        return None if same_bits(tensor, wanted) else "differs"
