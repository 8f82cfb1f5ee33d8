"""Where the recorder cannot vouch for a value, the tensor has none."""

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import on_meta  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


np = pytest.importorskip("numpy")


class Holder(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        self.register_buffer("value", make(), persistent=False)

    def forward(self, x):
        return self.proj(x) + self.value.float().sum()


def loaded(model, to_empty=False):
    (model.to_empty(device="cpu") if to_empty else model).load_state_dict(nn.Linear(2, 2).state_dict(prefix="proj."))
    return model


def fills_off_meta():
    table = torch.zeros(4)
    return table if table.is_meta else table.add_(1)


def fills_by_device():
    table = torch.empty(4)
    return table if table.device.type == "meta" else table.fill_(1)


def changes_its_array():
    array = np.zeros(4, dtype="float32")
    table = torch.as_tensor(array)
    array += 1
    return table


def writes_to_its_storage():
    table = torch.ones(4)
    table.untyped_storage().fill_(0)
    return table


def under_autocast():
    with torch.autocast("cpu"):
        return torch.ones(2, 2) / 3 @ torch.ones(2, 2)


@pytest.mark.parametrize("to_empty", [False, True])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (fills_off_meta, "acts differently on the meta device"),
        (fills_by_device, "acts differently on the meta device"),
        (changes_its_array, "an array was changed"),
        (under_autocast, "autocast"),
        (writes_to_its_storage, "writes to its storage"),
    ],
)
def test_it_is_refused_with_the_cause_until_the_user_fills_it(make, cause, to_empty):
    model = loaded(on_meta(lambda: Holder(make)), to_empty)
    for call in (model.proj, model):
        with pytest.raises(LoadError, match=rf"value: .*{cause}"):
            call(torch.ones(2))
    model.value = make()
    assert model(torch.ones(2)).isfinite().all()


def test_autocast_that_changes_nothing_is_no_doubt():
    with torch.autocast("cpu"):
        model = on_meta(lambda: Holder(lambda: torch.arange(4.0).exp()))
    assert torch.equal(loaded(model).value, torch.arange(4.0).exp())


def test_a_module_that_fills_its_buffer_when_it_needs_it_is_no_fault():
    class Lazy(Holder):
        def encode(self, x):
            x = self.proj(x)
            if self.value.is_meta:
                self.value = torch.ones(4)
            return self(x)

    assert loaded(on_meta(lambda: Lazy(fills_off_meta))).encode(torch.ones(2)).isfinite().all()


@pytest.mark.parametrize("write", [lambda t: t.data.div_(4), lambda t: t.data[1:].zero_(), lambda t: t.mul_(2)])
def test_a_write_after_the_context_is_refused(write):
    model = on_meta(lambda: Holder(lambda: torch.arange(4.0)))
    write(model.value)
    with pytest.raises(LoadError, match=r"value: .*changed after the meta context"):
        loaded(model)(torch.ones(2))


def test_reading_data_is_no_write_and_the_attribute_is_torchs_again_afterwards():
    import gc

    gc.collect()
    was_ours = "data" in vars(torch.Tensor)
    model = on_meta(lambda: Holder(lambda: torch.arange(4.0)))
    assert torch.Tensor.data is torch._C.TensorBase.data
    assert (type(model.value.data), model.value.data.shape) == (torch.Tensor, (4,))
    torch.compiler.reset()
    assert torch.compile(lambda x: x.data + 1, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2
    assert torch.equal(loaded(model).value, torch.arange(4.0))
    assert ("data" in vars(torch.Tensor)) == was_ours


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("name", ["randn", "rand_like", "randperm", "normal_", "multinomial", "dropout"])
def test_real_draws_take_their_place_in_a_seeded_sequence(explicit, name):
    def make():
        given = {"generator": torch.Generator().manual_seed(5)} if explicit else {}
        torch.manual_seed(5)
        before, ones = torch.rand(3, **given), torch.ones(4, device="cpu")
        real = {
            "randn": lambda: torch.randn(4, device="cpu", **given),
            "rand_like": lambda: torch.rand_like(ones),
            "randperm": lambda: torch.randperm(9, device="cpu", **given),
            "normal_": lambda: ones.normal_(**given),
            "multinomial": lambda: torch.multinomial(ones, 9, True, **given),
            "dropout": lambda: nn.functional.dropout(ones),
        }[name]()
        return torch.cat([before, real.to(before), torch.rand(3, **given)])

    assert torch.equal(loaded(on_meta(lambda: Holder(make))).value, make())


def test_a_seeded_draw_is_exact_however_much_was_drawn_before():
    def make():
        torch.manual_seed(5)
        torch.empty(20_000_000).uniform_()
        return torch.rand(3)

    assert torch.equal(loaded(on_meta(lambda: Holder(make))).value, make())


def test_the_string_meta_for_another_purpose_means_nothing():
    class Mixing(nn.LayerNorm):
        def __init__(self, device):
            super().__init__(2, device=device)
            self.mix = torch.eye(2, device=device)
            self.other = torch.eye(2, device="meta" if device != "cpu" else "cpu")
            self.template = torch.zeros(10**6, 10**6, device="meta")

    model = on_meta(lambda: Mixing("meta"))
    model.load_state_dict(Mixing("cpu").state_dict(), assign=True)
    assert torch.equal(model.mix, torch.eye(2))
    assert torch.equal(model.other, torch.eye(2))
    assert model.template.is_meta
