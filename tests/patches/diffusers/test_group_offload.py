"""Group offload to disk. The CPU stands in for the accelerator."""

import copy
import gc

import pytest

import loadguard
from tests.patches.saving.helpers import contents, lora, tiny, torch, transformers, vae

pytest.importorskip("diffusers", "0.35")

from loadguard.reproductions.group_offload import offload

pytestmark = pytest.mark.usefixtures("guarded")
IDS = torch.tensor([[0, 3, 1]])
LEVELS = pytest.mark.parametrize(
    "level", [{}, {"offload_type": "block_level", "num_blocks_per_group": 1}], ids=["leaf", "block"]
)


def t5():
    config = transformers.T5Config(vocab_size=16, d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=2)
    return tiny.trained(transformers.T5EncoderModel(config))


def assert_runs_as(model, eager):
    with torch.inference_mode():
        for _ in range(2):
            torch.testing.assert_close(model(input_ids=IDS)[0], eager(input_ids=IDS)[0])


def stamps(folder):
    return {file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.iterdir()}


@LEVELS
def test_a_tied_encoder_runs_and_no_call_writes_a_file(level, tmp_path):
    eager = t5()
    model = offload(copy.deepcopy(eager), tmp_path, **level)
    before = stamps(tmp_path)
    assert_runs_as(model, eager)
    assert stamps(tmp_path) == before


def test_a_model_without_ties_gets_the_files_of_stock_and_uses_them_again(tmp_path, stock):
    eager = vae()
    with stock():
        offload(copy.deepcopy(eager), tmp_path / "stock")
    offload(copy.deepcopy(eager), tmp_path / "guarded")
    assert contents(tmp_path / "guarded") == contents(tmp_path / "stock")
    before = stamps(tmp_path / "stock")
    live = offload(copy.deepcopy(eager), tmp_path / "stock")
    assert stamps(tmp_path / "stock") == before
    tiny.require_same(live, eager)


@LEVELS
def test_two_models_share_a_folder_and_the_second_takes_its_files_with_it(level, tmp_path):
    eager = [t5(), t5()]
    first = offload(copy.deepcopy(eager[0]), tmp_path, **level)
    before = stamps(tmp_path)
    second = offload(copy.deepcopy(eager[1]), tmp_path, **level)
    assert_runs_as(first, eager[0])
    assert_runs_as(second, eager[1])
    del second
    gc.collect()
    assert stamps(tmp_path) == before


def test_a_file_that_a_killed_process_left_unfinished_is_not_used(tmp_path):
    eager = t5()
    offload(copy.deepcopy(eager), tmp_path / "first")
    (tmp_path / "second").mkdir()
    for name, data in contents(tmp_path / "first").items():
        (tmp_path / "second" / name).write_bytes(data[:-4])
    assert_runs_as(offload(copy.deepcopy(eager), tmp_path / "second"), eager)


@LEVELS
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_effect(level, assign, tmp_path):
    model = offload(t5(), tmp_path, **level)
    for eager in (t5(), t5()):
        model.load_state_dict(copy.deepcopy(eager.state_dict()), assign=assign)
        assert_runs_as(model, eager)


def test_a_write_to_one_row_and_a_write_through_data_take_effect(tmp_path):
    eager = t5()
    model = offload(copy.deepcopy(eager), tmp_path)
    assert_runs_as(model, eager)
    for each in (model, eager):
        with torch.no_grad():
            each.shared.weight[3] = 2
        each.encoder.block[0].layer[0].SelfAttention.v.weight.data += 0.5
    assert_runs_as(model, eager)


@pytest.mark.parametrize("is_cast_first", [False, True])
def test_layerwise_casting_gives_what_it_gives_alone_and_writes_no_file(is_cast_first, tmp_path, stock):
    from diffusers.hooks import apply_layerwise_casting

    eager = tiny.trained(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))

    @torch.no_grad()
    def run(folder):
        model = copy.deepcopy(eager)
        steps = [lambda: offload(model, folder), lambda: apply_layerwise_casting(model, torch.bfloat16, torch.float32)]
        for step in reversed(steps) if is_cast_first else steps:
            step()
        return [model(torch.ones(4)).tolist() for _ in range(2)], contents(folder)

    guarded = run(tmp_path / "guarded")
    with stock():
        assert guarded == run(tmp_path / "stock")


def test_a_lora_can_be_added_and_fused(tmp_path):
    eager = t5()
    model = offload(copy.deepcopy(eager), tmp_path)
    merged = []
    for each in (model, eager):
        torch.manual_seed(0)
        merged.append(lora(each, target_modules=["v"]).merge_and_unload())
    assert_runs_as(*merged)


@pytest.mark.parametrize("is_offloaded_by_stock", [False, True])
def test_audit_finds_nothing_and_a_save_has_the_values(is_offloaded_by_stock, tmp_path, stock):
    eager = vae()
    model = copy.deepcopy(eager)
    if is_offloaded_by_stock:
        with stock():
            offload(model, tmp_path / "offload")
    else:
        offload(model, tmp_path / "offload")
    assert loadguard.audit(model, deep=True).ok
    model.save_pretrained(tmp_path / "saved")
    tiny.require_same(type(eager).from_pretrained(tmp_path / "saved"), eager)


def test_audit_still_finds_a_nan_that_is_on_disk(tmp_path):
    model = t5()
    model.encoder.final_layer_norm.weight.data[5] = torch.nan
    report = loadguard.audit(offload(model, tmp_path), deep=True)
    assert [finding.name for finding in report.findings] == ["encoder.final_layer_norm.weight"]
