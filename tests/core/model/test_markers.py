"""A marker is a hint, and never reaches a result."""

import copy

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import on_meta, require_same  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("cast", [torch.float16, torch.bfloat16, torch.float64])
def test_unfilled_memory_is_known_after_a_cast_through_data(dtype, cast):
    layer = nn.utils.skip_init(nn.Linear, 4, 4, dtype=dtype)
    layer.load_state_dict({"weight": torch.ones(4, 4)}, strict=False)
    for weight in layer.parameters():
        weight.data = weight.data.to(cast)
    with pytest.raises(LoadError, match=r"Linear: bias: uninitialised"):
        layer(torch.ones(4, dtype=cast))


@pytest.mark.parametrize("rows", [50, 10])
def test_rows_that_pad_a_table_need_not_be_written(rows):
    table, eager = nn.utils.skip_init(nn.Embedding, 64, 8), nn.Embedding(rows, 8)
    table.weight.data[:rows] = eager.weight
    assert torch.equal(table(torch.arange(rows)), eager(torch.arange(rows)))


def test_a_marker_in_the_padding_of_a_head_spoils_no_gradient():
    head, eager = on_meta(lambda: nn.Linear(8, 64, bias=False)).to_empty(device="cpu"), nn.Linear(8, 50, bias=False)
    head.weight.data.nan_to_num_(0)[:50] = eager.weight  # fresh memory is zeros, and here it would be NaN
    inputs = [torch.ones(8, requires_grad=True) for _ in range(2)]
    for layer, x in zip((head, eager), inputs, strict=True):
        layer(x)[:50].sum().backward()
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)


@pytest.mark.parametrize("byte", range(-128, 128, 5))
@pytest.mark.parametrize("to_empty", [False, True])
def test_what_a_load_wrote_is_filled_whatever_its_bytes(byte, to_empty):
    def build():
        layer = nn.LayerNorm(2)
        layer.register_buffer("packed", torch.zeros(8, 8, dtype=torch.int8).t())
        return layer

    eager, model = build(), on_meta(build)
    eager.packed.fill_(byte)
    (model.to_empty(device="cpu") if to_empty else model).load_state_dict(eager.state_dict())
    model(torch.ones(2))
    require_same(model, eager)


def test_also_if_they_are_the_markers_own():
    saved = {key: value.nan_to_num(1) for key, value in nn.utils.skip_init(nn.Linear, 4, 4).state_dict().items()}
    layer = nn.utils.skip_init(nn.Linear, 4, 4)
    layer.load_state_dict(saved)
    assert torch.equal(layer(torch.ones(4)), nn.functional.linear(torch.ones(4), *saved.values()))


def test_a_cache_that_forward_fills_in_part_is_no_fault():
    class Caching(nn.LayerNorm):
        def __init__(self, device=None):
            super().__init__(2, device=device)
            self.register_buffer("cache", torch.empty(9, 2, device=device), persistent=False)

        def forward(self, x):
            self.cache[0] = super().forward(x).detach()
            return self.cache[:1].sum(0)

    model, x = copy.deepcopy(nn.utils.skip_init(Caching)), torch.tensor([1.0, 2.0])
    model.reset_parameters()
    assert torch.equal(model(x), Caching()(x))


def test_a_device_without_addressable_memory_loads():
    pytest.importorskip("torch._lazy.ts_backend").init()
    eager = nn.BatchNorm1d(2)
    model = on_meta(lambda: nn.BatchNorm1d(2)).to_empty(device="lazy")
    model.load_state_dict(eager.state_dict())
    require_same(model.cpu(), eager)
