"""Every module in torch's own `module_db`, through each way to load from meta."""

import copy
import warnings

import pytest
from hypothesis import settings

import loadguard

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from loadguard.reproductions.tiny import require_same  # noqa: E402

# torch's test helpers would freeze its flags for the other tests, and give them another Hypothesis profile.
PROFILE = settings.get_current_profile_name()
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(torch.backends, "disable_global_flags", lambda: None)
    from torch.testing._internal.common_modules import module_db
settings.load_profile(PROFILE)

SAMPLES = 3
RECIPES = {
    "assign": lambda model, state: model.load_state_dict(state, assign=True),
    "copy": lambda model, state: model.load_state_dict(state),
    "to_empty": lambda model, state: model.to_empty(device="cpu").load_state_dict(state),
}


def outputs(model, sample):
    call = copy.deepcopy(sample.forward_input)
    torch.manual_seed(1)
    return model(*call.args, **call.kwargs)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_it_equals_the_eager_module(guarded, info, recipe):
    torch.use_deterministic_algorithms(True, warn_only=True)
    samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False)
    assert samples
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            made = sample.constructor_input
            eager = info.module_cls(*copy.deepcopy(made.args), **copy.deepcopy(made.kwargs)).float().eval()
            if info.is_lazy:
                outputs(eager, sample)
            args, kwargs = copy.deepcopy((made.args, {k: v for k, v in made.kwargs.items() if k != "device"}))
            with torch.device("meta"):
                model = info.module_cls(*args, **kwargs).float().eval()
            if info.is_lazy and recipe != "assign":
                model = info.module_cls(*args, **kwargs).eval()  # torch cannot give a lazy meta tensor memory
                recipe = "copy"
            RECIPES[recipe](model, copy.deepcopy(eager.state_dict()))
            require_same(model, eager)
            assert loadguard.audit(model).ok
            torch.testing.assert_close(outputs(model, sample), outputs(eager, sample), rtol=0, atol=0, equal_nan=True)
