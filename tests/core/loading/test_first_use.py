"""An unfilled tensor is refused when a forward pass reads it, and only then."""

import gc
import weakref

import pytest

from loadguard import LoadError

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import Net, on_meta, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")


X = torch.ones(2, 4)


class Towers(nn.Module):
    def __init__(self, use=lambda self, x: x):
        super().__init__()
        self.body, self.spare, self.use = nn.Linear(4, 4), nn.Linear(4, 4), use
        self.gate = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.use(self, self.body(x))


def with_body_only(way, use=lambda self, x: x):
    eager, model = trained(Towers(use)), on_meta(lambda: Towers(use))
    if way == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(eager.body.state_dict(prefix="body."), strict=False, assign=way == "assign")
    return model, eager


EACH_WAY = pytest.mark.parametrize("way", ["assign", "to_empty"])
NOT_READS = {
    "nothing": lambda m, x: x,
    "shape and dtype": lambda m, x: x.to(m.gate.dtype) * m.gate.shape[0] * len(m.spare.weight),
    "template": lambda m, x: x + torch.zeros_like(m.gate, device="cpu"),
    "view": lambda m, x: (m.spare.weight.t()[0], x)[1],
    "cast": lambda m, x: (m.gate.half(), x)[1],
}
READS = {
    "child": (lambda m, x: m.spare(x), "spare.weight"),
    "own": (lambda m, x: x * m.gate, "gate"),
    "child's weight": (lambda m, x: nn.functional.linear(x, m.spare.weight), "spare.weight"),
    "view": (lambda m, x: nn.functional.linear(x, m.spare.weight.t().float()), "spare.weight"),
    "in place": (lambda m, x: x.detach().add_(m.gate.data), "gate"),
    "number": (lambda m, x: x * m.gate[0].item(), "gate"),
}


@EACH_WAY
@pytest.mark.parametrize("use", NOT_READS.values(), ids=NOT_READS)
def test_what_nothing_reads_is_no_fault(way, use):
    model, eager = with_body_only(way, use)
    for _ in range(2):
        assert torch.equal(model(X), eager(X))
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    assert not any(module._forward_hooks for module in model.modules())


@EACH_WAY
@pytest.mark.parametrize(("use", "name"), READS.values(), ids=READS)
def test_a_read_is_refused_by_name_every_time(way, use, name):
    model, _ = with_body_only(way, use)
    for _ in range(3):
        with pytest.raises(LoadError, match=name):
            model(X)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_a_weight_whose_data_the_constructor_replaces_is_refused():
    def build():
        layer = nn.Linear(4, 4, bias=False)
        layer.weight.data = torch.ones(4, 4)
        return layer

    with pytest.raises(LoadError, match="weight"):
        on_meta(build)(torch.ones(4))


def test_allow_is_not_suggested_where_torch_would_fail_all_the_same():
    model = on_meta()
    model.steps.mul_(2)
    model.load_state_dict(Net().state_dict(), assign=True)
    with pytest.raises(LoadError, match="steps") as error:
        model(torch.tensor([1]))
    assert "loadguard.allow" not in str(error.value)


@EACH_WAY
@pytest.mark.parametrize("late", [lambda m, x: m.spare(x), lambda m, x: x * m.gate])
def test_a_read_in_a_later_pass_is_refused(way, late):
    model, _ = with_body_only(way, lambda m, x: late(m, x) if m.training else x)
    for _ in range(3):
        model.eval()(X)
    with pytest.raises(LoadError, match="gate"):
        model.train()(X)


def test_a_pass_that_gives_meta_outputs_is_no_fault():
    model = on_meta(lambda: nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 3)))
    for _ in range(2):
        shapes = model(torch.tensor([[1, 2]]))
        assert (type(shapes), shapes.is_meta, shapes.shape) == (torch.Tensor, True, (1, 2, 3))


def by_load(layer, state):
    layer.load_state_dict(state, assign=True)


def by_hand(layer, state):
    for key, value in state.items():
        setattr(layer, key, type(getattr(layer, key))(value))


@EACH_WAY
@pytest.mark.parametrize("fill", [by_load, by_hand, lambda layer, state: layer.load_state_dict(state)])
def test_a_forward_may_stream_its_layers(way, fill):
    source = nn.Linear(4, 4)

    def stream(model, x):
        fill(model.spare, source.state_dict())
        assert type(model.spare.weight) is nn.Parameter
        x = model.spare(x)
        model.spare.to("meta")
        return x

    model, eager = with_body_only(way, stream)
    for _ in range(2):
        assert torch.equal(model(X), source(eager.body(X)))


def test_an_interrupt_leaves_a_model_that_loads_and_runs():
    def interrupt(model, x):
        raise KeyboardInterrupt

    model, eager = with_body_only("assign", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(X)
    model.use = eager.use = READS["child"][0]
    model.load_state_dict(eager.state_dict())
    assert torch.equal(model(X), eager(X))
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}


def test_the_check_keeps_no_local_of_the_caller_alive():
    class Server:
        def start(self):
            state = nn.Linear(4, 4).state_dict()
            reference, model = weakref.ref(state["weight"]), nn.utils.skip_init(nn.Linear, 4, 4)
            for key, weight in model.named_parameters():
                weight.data.copy_(state[key])
            model(X)
            del state
            gc.collect()
            return reference()

    assert Server().start() is None


def initialised_by_hand(blocks=2):
    model = on_meta(lambda: nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(blocks))))
    for block in model.to_empty(device="cpu"):
        block[0].reset_parameters()
    torch.compiler.reset()
    return model


@pytest.mark.parametrize("how", ["function", "model", "blocks", "strict export", "export"])
def test_a_model_that_was_initialised_by_hand_compiles_before_its_first_forward(how):
    model = initialised_by_hand(12)
    if how == "blocks":  # more of them than the compiler has patience for, if it were to compile our hook
        compiled = nn.Sequential(*(torch.compile(block, backend="eager", fullgraph=True) for block in model))
    elif "export" in how:
        compiled = torch.export.export(model, (X,), strict="strict" in how).module()
    else:
        compiled = torch.compile(model if how == "model" else lambda x: model(x), backend="eager", fullgraph=True)
    for _ in range(2):
        assert torch.equal(compiled(X), model(X))


def test_a_model_with_an_unused_tower_compiles():
    model, eager = with_body_only("to_empty")
    torch.compiler.reset()
    assert torch.equal(torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(X), eager(X))
    assert torch.equal(torch.compile(model, backend="eager")(X), eager(X))
