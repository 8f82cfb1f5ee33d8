"""What a constructor puts on a parameter is there after each way to fill it."""

import pickle
import warnings

import pytest

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions import tiny  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.scale, self.steps = 0.5, []
        self.bias._no_weight_decay = True
        self.add_hooks()

    def add_hooks(self):
        self.handle = self.weight.register_hook(lambda grad: grad * self.scale)
        self.bias.register_post_accumulate_grad_hook(lambda bias: self.steps.append(1))


FILLS = {
    "assign": lambda model: model.load_state_dict(Net().state_dict(), assign=True),
    "copy": lambda model: model.load_state_dict(Net().state_dict()),
    "to_empty": lambda model: model.to_empty(device="cpu").reset_parameters(),
    "materialize": lambda model: loadguard.materialize(model, "cpu"),
}


@pytest.fixture(params=FILLS)
def model(request, guarded):
    FILLS[request.param](model := tiny.on_meta(Net))
    return model


def gradient(model):
    model.zero_grad()
    model(torch.ones(2)).backward()
    return model.weight.grad[0, 0].item()


def test_attributes_and_hooks_are_kept_and_a_handle_still_removes_its_hook(model):
    assert vars(model.bias) == {"_no_weight_decay": True}
    assert (gradient(model), model.steps) == (0.5, [1])
    model.handle.remove()
    assert gradient(model) == 1


def test_hooks_that_are_registered_again_run_once(model):
    model.add_hooks()
    assert (gradient(model), model.steps) == (0.5, [1])


def test_so_does_one_that_is_written_a_second_time(model):
    model.weight.register_hook(lambda g: g * model.scale)
    assert gradient(model) == 0.5


def test_other_hooks_run_as_well(model):
    seen = []
    model.weight.register_hook(lambda grad: grad * 3)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(1))
    assert (gradient(model), model.steps, seen) == (1.5, [1], [1])


@pytest.mark.parametrize("fill", FILLS)
def test_tensors_that_they_hold_get_their_values(fill):
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            mask, self.bias.bounds = torch.tensor([[0.25, 0]]), torch.arange(2)
            self.weight.register_hook(lambda grad: grad * mask)

    FILLS[fill](model := tiny.on_meta(Masked))
    assert (gradient(model), model.bias.bounds.tolist()) == (0.25, [0, 1])


def test_a_pickled_parameter_has_no_name_of_ours(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that it drops hooks
        assert b"loadguard" not in pickle.dumps(model.weight)


def test_the_parameters_of_another_model_keep_their_own():
    donor, model = Net(), tiny.on_meta(Net)
    donor.bias._no_weight_decay = False
    model.load_state_dict(donor.state_dict(keep_vars=True), assign=True)
    assert (gradient(donor), donor.steps, model.steps, donor.bias._no_weight_decay) == (0.5, [1], [], False)


def test_through_from_pretrained(tmp_path):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Marked(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.layer = Net()
            self.post_init()

    Marked(Marked.config_class()).save_pretrained(tmp_path)
    layer = Marked.from_pretrained(tmp_path, low_cpu_mem_usage=True).layer
    assert layer.bias._no_weight_decay
    assert gradient(layer) == 0.5
