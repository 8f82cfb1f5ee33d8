"""Every tensor is saved with its value, or nothing is written."""

import copy

import pytest

import loadguard
from loadguard.catalogue import within
from tests.patches.saving.helpers import (
    before_each_file_operation,
    contents,
    llama,
    partition,
    pipeline,
    tiny,
    to_meta,
    torch,
    transformers,
    vae,
)

pytestmark = pytest.mark.usefixtures("guarded")
CPU = torch.device("cpu")


def last_layer(model):
    return [module for module in model.modules() if module._parameters][-1]


def unfill(layer):
    to_meta(layer)
    layer.to_empty(device="cpu")


@pytest.mark.parametrize("build", [llama, vae, pipeline])
@pytest.mark.parametrize(("empty", "cause"), [(to_meta, "meta"), (unfill, "uninitialised"), (partition, "ZeRO-3")])
def test_a_tensor_without_a_value_is_refused_before_any_file_operation(build, empty, cause, tmp_path):
    model, operations = build(), []
    empty(last_layer(getattr(model, "unet", model)))
    refused = pytest.raises(loadguard.LoadError, match=rf"weight.*{cause}")
    with before_each_file_operation(tmp_path, operations.append), refused as error:
        model.save_pretrained(tmp_path / "model")
    assert not operations
    assert ("loadguard.allow" in str(error.value)) == (cause != "meta")  # the library cannot write a meta tensor


def test_what_counts_is_the_state_dict_that_is_saved(tmp_path):
    model, hollow = llama(), llama()
    partition(hollow.lm_head)
    hollow.save_pretrained(tmp_path, state_dict=model.state_dict())
    with pytest.raises(loadguard.LoadError, match=r"lm_head\.weight"):
        hollow.save_pretrained(tmp_path, state_dict=copy.deepcopy(hollow.state_dict()))
    with pytest.raises(loadguard.LoadError, match=r"model\.norm\.weight"):
        model.save_pretrained(tmp_path, state_dict={"model.norm.weight": torch.empty(16, device="meta")})
    hollow.save_pretrained(tmp_path, is_main_process=False)
    tiny.require_same(type(model).from_pretrained(tmp_path), model)


def test_a_meta_tensor_that_is_not_saved_is_no_fault_and_hooks_run_once(tmp_path):
    model, calls = llama(), []
    to_meta(model.lm_head)
    to_meta(model.model.norm)
    model._keys_to_ignore_on_save = ["lm_head.weight"]
    model._register_state_dict_hook(lambda _, state, *rest: calls.append(state.pop("model.norm.weight")))
    model.register_buffer("nothing", torch.empty(0))
    attributes = set(vars(model))
    model.save_pretrained(tmp_path)
    assert (len(calls), set(vars(model))) == (1, attributes)


def test_a_model_that_its_owner_has_filled_is_saved(tmp_path):
    model = llama()
    unfill(model.lm_head)
    model.lm_head.weight.data.normal_()
    model.save_pretrained(tmp_path)
    tiny.require_same(type(model).from_pretrained(tmp_path), model)


def test_allow_lets_an_unfilled_tensor_be_saved(tmp_path):
    model = llama()
    unfill(model.lm_head)
    with loadguard.allow("lm_head.*"):
        model.save_pretrained(tmp_path)
    assert "model.safetensors" in contents(tmp_path)


@pytest.mark.parametrize("build", [lambda: llama(tie_word_embeddings=True), vae], ids=["llama", "vae"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_weights_are_saved_with_their_values(build, place, tmp_path):
    accelerate, eager = pytest.importorskip("accelerate"), build()
    model = copy.deepcopy(eager)
    if place == "cpu":
        accelerate.cpu_offload(model, CPU, offload_buffers=True)
    else:
        accelerate.disk_offload(model, str(tmp_path / "offload"), CPU)
    model.save_pretrained(tmp_path / "saved")
    tiny.require_same(type(eager).from_pretrained(tmp_path / "saved"), eager)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("is_given", [False, True], ids=["own state dict", "given state dict"])
@pytest.mark.parametrize("head", ["cpu", "disk"])
def test_a_model_with_a_device_map_is_saved_whole(head, is_given, tmp_path):
    pytest.importorskip("accelerate", minversion="1.16" if head == "disk" else None)  # older ones may refuse the map
    if head == "disk" and not any(within(transformers.__version__, versions) for versions in ("==4.57.*", ">=5.27")):
        pytest.skip("not known to load a model that is all on disk")
    eager = llama()
    eager.save_pretrained(tmp_path / "first")
    places = {"model": "disk", "lm_head": head}
    model = type(eager).from_pretrained(tmp_path / "first", device_map=places, offload_folder=tmp_path / "offload")
    model.save_pretrained(tmp_path / "saved", state_dict=model.state_dict() if is_given else None, max_shard_size="5KB")
    tiny.require_same(type(eager).from_pretrained(tmp_path / "saved"), eager)


def test_a_module_under_two_names_loads_without_loadguard(tmp_path, stock):
    class Net(tiny.custom_base()):
        def __init__(self, config):
            super().__init__(config)
            self.block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
            self.again = torch.nn.ModuleDict({"block": self.block})
            self.post_init()

    eager = tiny.saved(Net, tmp_path)
    with stock():
        tiny.require_same(Net.from_pretrained(tmp_path), eager)


def test_a_diffusers_module_under_two_names_loads_without_loadguard(tmp_path, stock):
    diffusers = pytest.importorskip("diffusers")

    class Twice(diffusers.ModelMixin, diffusers.ConfigMixin):
        config_name = "config.json"

        def __init__(self):
            super().__init__()
            self.register_to_config()
            self.block = self.again = torch.nn.Sequential(torch.nn.Linear(4, 4))

    eager = tiny.trained(Twice())
    eager.save_pretrained(tmp_path)
    with stock():
        tiny.require_same(Twice.from_pretrained(tmp_path), eager)


def test_a_declared_tie_is_saved_once_as_by_stock(tmp_path, stock):
    model = llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "guarded")
    with stock():
        model.save_pretrained(tmp_path / "stock")
    assert contents(tmp_path / "guarded") == contents(tmp_path / "stock")
