"""Constructors that run on meta give what they give eagerly."""

import copy

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import loadguard

torch = pytest.importorskip("torch")
np = pytest.importorskip("numpy")
nn = torch.nn

from loadguard.reproductions.tiny import require_same  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


def seeded(shape):
    generator = torch.Generator().manual_seed(3)
    return torch.randn(shape, generator=generator) + torch.rand(shape, generator=generator)


def changed_later(tensor):
    real = torch.from_numpy(np.full((4, 4), 2, dtype="float32"))
    result = tensor * real
    real.zero_()
    return result


def assign(target, index, value):
    target[index] = value
    return target


def set_data(tensor, data):
    tensor.data = data
    return tensor


def through_numpy(tensor):
    tensor.numpy()[0, 0] = 5
    return tensor


def after_numpy(tensor):
    array = tensor.numpy()
    doubled = tensor.mul_(2) * 2
    array[0, 0] += 1
    return doubled + tensor


def running_mean(tensor):
    mean = torch.zeros(4)
    nn.functional.batch_norm(tensor, mean, torch.ones(4), training=True)
    return mean.repeat(4, 1)


# Each makes a 4 x 4 tensor from two earlier ones and a small number.
OPERATIONS = {
    "arange": lambda a, b, n: torch.arange(16).view(4, 4) / (n + 3),
    "full": lambda a, b, n: torch.full((4, 4), n + 0.1),
    "ones": lambda a, b, n: torch.ones(4, 4, dtype=torch.float64 if n else None),
    "zeros of a computed size": lambda a, b, n: torch.zeros(torch.ones(4, dtype=torch.long).sum(), 4),
    "list": lambda a, b, n: torch.tensor([[n, 1.5, 2, 3]] * 4),
    "linspace": lambda a, b, n: torch.linspace(0, n, 16).reshape(4, 4),
    "numpy": lambda a, b, n: torch.as_tensor(np.eye(4, dtype="float32") * n),
    "real": lambda a, b, n: torch.Tensor([[n, 1, 2, 3]] * 4),
    "seeded": lambda a, b, n: seeded((4, 4)),
    "like": lambda a, b, n: torch.ones_like(a) + b.new_tensor(n),
    "empty filled": lambda a, b, n: nn.init.constant_(torch.empty(4, 4), n),
    "same": lambda a, b, n: a,
    "transpose": lambda a, b, n: a.t(),
    "data": lambda a, b, n: a.data,
    "add": lambda a, b, n: a + b,
    "matmul": lambda a, b, n: (a.float() @ b.float()).tanh(),
    "cat": lambda a, b, n: torch.cat([a[:2].float(), b[2:].float()]),
    "sort": lambda a, b, n: a.sort(stable=True)[n % 2].float(),
    "mul_": lambda a, b, n: a.mul_(0.5),
    "add_": lambda a, b, n: a.add_(b.clone()),
    "fill_": lambda a, b, n: a.fill_(n),
    "row fill_": lambda a, b, n: (a[n].fill_(7), a)[1],
    "triu_": lambda a, b, n: a.triu_(1),
    "copy_": lambda a, b, n: a.copy_(b.clone()),
    "out": lambda a, b, n: torch.add(b.float(), n, out=torch.empty(4, 4)),
    "slice": lambda a, b, n: assign(a, (slice(None), n), b[0].clone()),
    "mask": lambda a, b, n: assign(a, b > 1, n),
    "index": lambda a, b, n: a[torch.LongTensor([3, n, 1, 0])],
    "half": lambda a, b, n: a.to(torch.bfloat16),
    "double": lambda a, b, n: a.double(),
    "deepcopy": lambda a, b, n: copy.deepcopy(a),
    "set data": lambda a, b, n: set_data(a.clone(), b * 2),
    "changed later": lambda a, b, n: changed_later(a),
    "item": lambda a, b, n: a + b[0, n].item(),
    "branch": lambda a, b, n: a * 2 if (b > 1).any() else a - 1,
    "nonzero": lambda a, b, n: a + b.nonzero().sum(),
    "tolist": lambda a, b, n: torch.tensor(a.tolist()),
    "write through numpy": lambda a, b, n: through_numpy(a.float() + 1),
    "write on both sides of numpy": lambda a, b, n: after_numpy(a.float() + 1),
    "running mean": lambda a, b, n: running_mean(a.float()),
    "real out": lambda a, b, n: torch.arange(16, out=torch.LongTensor()).view(4, 4) / 2,
}
HIDES_INDEXING = torch.__version__ < "2.4"
if HIDES_INDEXING:
    del OPERATIONS["index"]
PROGRAMS = st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), *[st.integers(0, 3)] * 3), min_size=1, max_size=10)


class Generated(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        made = [torch.arange(16.0).view(4, 4)]
        for name, first, second, number in program:
            made.append(OPERATIONS[name](made[~first % len(made)], made[~second % len(made)], number))
        for index, tensor in enumerate(made[::2]):
            self.register_buffer(f"buffer{index}", tensor, persistent=False)
        self.held = {"rest": (made[1::2], 1)}


def by_assign(model, state):
    model.load_state_dict(state, assign=True)


def by_copy(model, state):
    model.load_state_dict(state)


def by_to_empty(model, state):
    model.to_empty(device="cpu").load_state_dict(state)


RECIPES = [by_assign, by_copy, by_to_empty]


def storages(model):
    tensors = [*model._buffers.values(), *model.held["rest"][0]]
    pointers = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [pointers.index(pointer) for pointer in pointers]


@given(PROGRAMS, st.sampled_from(RECIPES), st.sampled_from([None, "deepcopy", "half"]))
@example([("write through numpy", 0, 0, 0), ("deepcopy", 0, 0, 0), ("add_", 1, 0, 0)], by_assign, None)
@example([("write through numpy", 0, 0, 0), ("transpose", 0, 0, 0)], by_assign, "deepcopy")
def test_generated_constructors_match_an_eager_build(program, recipe, afterwards):
    eager = Generated(program)
    with torch.device("meta"):
        model = Generated(program)
    if afterwards == "deepcopy":
        model = copy.deepcopy(model)
    elif afterwards == "half":
        model, eager = model.half(), eager.half()
    state = torch.get_rng_state()
    recipe(model, eager.state_dict())
    require_same(model, eager)
    assert storages(model) == storages(eager)
    assert torch.equal(torch.get_rng_state(), state)


class Holder(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        self.register_buffer("value", make(), persistent=False)


def loaded(make):
    eager = Holder(make)
    with torch.device("meta"):
        model = Holder(make)
    model.load_state_dict(eager.state_dict(), assign=True)
    return model, eager


def after_seeding(initialise):
    def make():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
            torch.rand(3)
            return initialise(torch.zeros(4, 4, 3))

    return make


@pytest.mark.parametrize("name", ["normal_", "trunc_normal_", "orthogonal_", "xavier_uniform_", "dirac_"])
def test_initialisers_after_a_seed_of_the_constructors_own_are_exact(name):
    require_same(*loaded(after_seeding(getattr(nn.init, name))))


def test_a_function_that_draws_through_other_operators_is_exact_after_a_seed():
    require_same(*loaded(after_seeding(nn.functional.gumbel_softmax)))


def test_a_write_through_numpy_reaches_a_large_tensor():
    require_same(*loaded(lambda: through_numpy(torch.zeros(2000, 1000))))


def test_a_generator_that_is_seeded_again_starts_again():
    def make():
        generator = torch.Generator()
        return torch.stack([torch.rand(3, generator=generator.manual_seed(1)) for _ in range(2)])

    require_same(*loaded(make))


def test_replay_uses_the_default_dtype_of_the_time():
    torch.set_default_dtype(torch.bfloat16)
    try:
        eager = Holder(lambda: torch.arange(300) / 7)
        with torch.device("meta"):
            model = Holder(lambda: torch.arange(300) / 7)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.autocast("cpu"), torch.inference_mode():
        model.load_state_dict(eager.state_dict(), assign=True)
    require_same(model, eager)
    assert not model.value.is_inference()
    assert torch.get_default_dtype() == torch.float32


def test_nested_meta_contexts_log_a_write_once():
    def make():
        with torch.device(torch.empty(0).device):
            return torch.ones(3).mul_(2).add_(1)

    require_same(*loaded(make))


def test_a_random_buffer_is_drawn_with_a_warning_and_agrees_with_what_was_read(caplog):
    read = []

    def make():
        value = torch.randn(5)
        read.append((value * 2).tolist())
        return value

    model, _ = loaded(make)
    assert (model.value * 2).tolist() == read[-1]
    assert [(r.levelname, r.repairs[0].kind) for r in caplog.records] == [("WARNING", "drawn")]


def test_a_large_random_weight_is_not_drawn_to_answer_a_read():
    with torch.device("meta"), pytest.raises(loadguard.LoadError, match="large randomly initialised"):
        Holder(lambda: nn.Linear(2048, 2048).weight.std().item())


def test_a_constructors_own_mistake_keeps_its_error():
    with torch.device("meta"), pytest.raises(RuntimeError, match=r"must match|broadcast"):
        torch.ones(3) + torch.ones(4)


def test_indexing_is_exact_or_where_torch_hides_it_refused():
    model, eager = loaded(lambda: torch.arange(4.0)[torch.tensor([2, 0])])
    if HIDES_INDEXING:
        assert [finding.name for finding in loadguard.audit(model).findings] == ["value"]
    else:
        require_same(model, eager)


SPARSE = {
    "converted": lambda: torch.eye(3).to_sparse(),
    "constructed": lambda: torch.sparse_coo_tensor([[0, 2]], [1.0, 2.0], (3,)),
}


@pytest.mark.parametrize("make", SPARSE.values(), ids=SPARSE)
def test_sparse_buffers_are_computed_at_once(make):
    model, eager = loaded(make)
    assert torch.equal(model.to_empty(device="cpu").value.to_dense(), eager.value.to_dense())


def test_a_tensor_made_from_meta_scalars_has_their_values():
    require_same(*loaded(lambda: torch.tensor(list(torch.arange(3) * 2), dtype=torch.float64)))


@pytest.mark.parametrize("make", [lambda n: nn.Linear(n, 3), lambda n: nn.Embedding(n, 2), lambda n: nn.LayerNorm([n])])
def test_a_layer_whose_size_is_computed_with_tensors_stays_on_meta(make):
    eager = make(torch.arange(4).sum())
    with torch.device("meta"):
        layer = make(torch.arange(4).sum())
    assert layer.weight.is_meta
    assert layer.weight.shape == eager.weight.shape


def test_a_copy_that_torch_rebuilds_as_an_empty_tensor_is_refused():
    model, _ = loaded(lambda: copy.copy(torch.ones(3)))
    assert [finding.name for finding in loadguard.audit(model).findings] == ["value"]


def test_a_call_that_only_fails_on_real_tensors_names_its_tensor():
    with torch.device("meta"):
        model = Holder(lambda: torch.ones(3).index_select(0, torch.tensor([5])))
        model.register_buffer("fine", torch.ones(3), persistent=False)
    model.load_state_dict(Holder(lambda: None).state_dict(), assign=True)
    assert torch.equal(model.fine, torch.ones(3))
    with pytest.raises(loadguard.LoadError, match=r"^Holder: value: .*out of range"):
        model.proj(torch.ones(2))


def test_a_write_that_was_not_recorded_is_refused():
    with torch.device("meta"):
        model = Holder(lambda: torch.ones(3))
    model.value.mul_(2)
    model.load_state_dict(Holder(lambda: torch.ones(3)).state_dict(), assign=True)
    assert [finding.name for finding in loadguard.audit(model).findings] == ["value"]
