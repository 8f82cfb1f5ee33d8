"""Taking a fingerprint of real tensors, and its file."""

import json
import os
from pathlib import Path

import pytest

import loadguard
from loadguard.cli import InputError
from loadguard.cli.fingerprint import Run, Sketch, file
from loadguard.cli.fingerprint.compare import compare

torch = pytest.importorskip("torch")

from loadguard.cli.fingerprint.take import take  # noqa: E402
from loadguard.reproductions.tiny import Net  # noqa: E402


def holding(tensor, persistent=False):
    module = torch.nn.Module()
    module.register_buffer("table", tensor, persistent=persistent)
    return take(module, "model", {})


def differs(old, new, persistent=False):
    return bool(compare(holding(old, persistent), holding(new, persistent)).differences)


def one_step_up(tensor):
    return torch.nextafter(tensor, torch.full_like(tensor, float("inf")))


def with_value(tensor, index, value):
    changed = tensor.clone()
    changed.view(-1)[index] = value
    return changed


FREQUENCIES = 1 / 500000 ** (torch.arange(0, 128, 2) / 128)


def table(frequencies):
    return torch.outer(torch.arange(2048.0), frequencies).sin()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_computed_tensor_may_be_rounded_differently(dtype):
    assert not differs(FREQUENCIES.to(dtype), (FREQUENCIES * (1 + torch.finfo(dtype).eps)).to(dtype))
    other = torch.where(torch.arange(64) % 8 == 3, one_step_up(FREQUENCIES), FREQUENCIES)
    assert not torch.equal(table(FREQUENCIES).to(dtype), table(other).to(dtype))
    assert not differs(table(FREQUENCIES).to(dtype), table(other).to(dtype))


def test_one_changed_or_moved_value_of_a_computed_tensor_differs():
    large, mask = table(FREQUENCIES), torch.full((77, 77), float("-inf")).triu(1)
    assert differs(FREQUENCIES, FREQUENCIES * 1.001)
    assert differs(FREQUENCIES, with_value(FREQUENCIES, -1, 0))
    assert differs(large, with_value(large, 70000, large.view(-1)[70000] + 0.02))
    assert differs(large, large[[1, 0, *range(2, 2048)]])
    assert differs(mask, with_value(mask, 5, 0))
    assert differs(torch.arange(10**6), with_value(torch.arange(10**6), -1, 10**6))


def test_a_stored_tensor_must_keep_every_bit():
    assert differs(FREQUENCIES, one_step_up(FREQUENCIES), persistent=True)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.bfloat16(),
        lambda x: x > 1,
        lambda x: x[0, 1],
        lambda x: x[:1, 1:2],
        lambda x: x[0].expand(3, 3),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.float8_e4m3fn),
    ],
)
def test_every_form_of_tensor_is_read(form):
    values = torch.arange(6.0).reshape(2, 3)
    assert not differs(form(values), form(values.clone()))
    assert differs(form(values), form(values + 2))


def test_the_layout_in_memory_is_no_difference():
    values = torch.arange(6.0).reshape(2, 3)
    assert not differs(values, values.t().contiguous().t(), persistent=True)


@pytest.fixture
def fingerprint():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.register_buffer('caf\xe9 "\n', torch.rand(3), persistent=False)
    model.register_buffer("nothing", torch.empty(0), persistent=False)
    output = Sketch((2,), 1.5, (0.5, -1.0))
    runs = {"forward": Run({"x": {"noise": [2]}}, 0.25, {"output": output}, {"0": output}, [[1, 2]])}
    return take(model, "model", {"torch": "2"})._replace(runs=runs, settings={"config": {"eps": 1e-5}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_the_fingerprint_back(fingerprint, tmp_path, encoding):
    path = tmp_path / "f.json"
    file.write(fingerprint, path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert file.read(path) == fingerprint
    assert fingerprint.ties == [["0.weight", "1.weight"]]


def test_a_failed_write_leaves_the_old_file(fingerprint, tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "f.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        file.write(fingerprint, path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "[]", "not a fingerprint"),
        (lambda text: text.replace('fingerprint": 2', 'fingerprint": 3'), "format 3"),
        (lambda text: text.replace('"runs"', '"other"'), "it has no 'runs'"),
        (lambda text: text.replace('ance": 0.25', 'ance": NaN'), "not finite"),
        (lambda text: text.replace('"noise": [2]', '"noise": [99999, 99999]'), "larger than the limit"),
        (lambda text: text.replace('"digest"', '"other"', 1), "the entry for 0.bias has a missing"),
        (lambda text: text.replace('"1.bias"', '"0.bias"'), "0.bias is listed twice"),
        (lambda text: json.dumps(json.loads(text) | {"ties": [["a", "b"]]}), "a tie names a"),
        (lambda text: text.replace('"tensors"', '"other"'), "it has no 'tensors'"),
    ],
)
def test_a_damaged_file_is_refused(fingerprint, tmp_path, damage, message):
    path = tmp_path / "f.json"
    file.write(fingerprint, path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=message):
        file.read(path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_a_hook_recomputes_is_neither_compared_nor_audited():
    layer = torch.nn.utils.weight_norm(torch.nn.Linear(2, 2))
    before = take(layer, "model", {})
    layer.weight = torch.full((2, 2), torch.nan)  # as it is left when the initialisers are skipped
    assert compare(before, take(layer, "model", {})) == ([], [])
    assert loadguard.audit(layer, deep=True).ok


def fixed_net():
    model = Net()
    model.embed.weight.data = torch.arange(24.0).view(6, 4)
    return model


def test_a_file_of_format_1_is_read_whole_and_still_matches():
    """The file was written by 0.1.0, and must not be written again."""
    saved, now = file.read(Path(__file__).with_name("format_1.json")), take(fixed_net(), "net", {})
    assert (saved.tensors.keys(), saved.ties) == (now.tensors.keys(), now.ties)
    assert compare(saved, now) == ([], [])
    assert compare(saved, take(Net(), "net", {})).differences
