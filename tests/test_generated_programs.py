"""Generated programs, run three times: guarded, stock, and as the eager reference in which nothing is ever emptied.

Wherever stock equals the reference, guarded equals stock, errors included. And a guarded forward pass gives the
reference's output or no values at all.
"""

import copy
import gc
import io
import warnings
import weakref

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import loadguard

torch = pytest.importorskip("torch")
nn = torch.nn

from loadguard.reproductions.tiny import tensors_of  # noqa: E402

TRAITS = ["tie", "shared module", "buffer", "attribute", "norm", "unused head", "odd attributes", "hook"]
IDS = torch.tensor([1, 2, 4])
hook_calls = []


class Options(dict):
    """As EasyDict: its keys hide the methods of a dict."""

    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self

    def __reduce__(self):
        return Options, ()


class DeadProxy(list):
    def __init__(self):
        super().__init__([weakref.proxy(nn.ReLU())])

    def __reduce__(self):
        return DeadProxy, ()


def count_call(*_):
    hook_calls.append(1)


class Model(nn.Module):
    def __init__(self, traits):
        super().__init__()
        self.traits = traits
        self.embed, self.body, self.head = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Linear(4, 6, bias=False)
        self.again = self.body if "shared module" in traits else nn.Identity()
        self.norm = nn.BatchNorm1d(4) if "norm" in traits else nn.Identity()
        if "tie" in traits:
            self.head.weight = self.embed.weight
        if "unused head" in traits:
            self.spare = nn.Linear(4, 2)
        if "buffer" in traits:
            self.register_buffer("steps", torch.arange(4.0) / 3 + 1, persistent=False)
        if "attribute" in traits:
            self.scales = {"inner": [torch.full((4,), 1.5)]}
        if "odd attributes" in traits:
            self.options, self.owner = Options(items=3, values=[1, 2]), DeadProxy()
        if "hook" in traits:
            self.body.register_load_state_dict_post_hook(count_call)
        self.eval()

    def forward(self, ids):
        x = self.norm(self.again(self.body(self.embed(ids))))
        if "buffer" in self.traits:
            x = x * self.steps
        if "attribute" in self.traits:
            x = x * self.scales["inner"][0].to(x.dtype)
        return self.head(x)


def values(shape, seed):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) + 0.5


class Run:
    def __init__(self, is_reference=False):
        self.is_reference = is_reference

    def build(self, traits, on_meta):
        torch.manual_seed(0)
        with torch.device("meta" if on_meta and not self.is_reference else "cpu"):
            self.model = Model(traits)
        torch.manual_seed(1)

    def cast(self, dtype):
        self.model.to(dtype)

    def move(self, device):
        if device == "cpu" or not self.is_reference:
            self.model.to(device)

    def to_empty(self, by_module):
        for module in [] if self.is_reference else self.model.modules() if by_module else [self.model]:
            module.to_empty(device="cpu", recurse=not by_module)

    def initialise(self, seed, through_data):
        with torch.no_grad():
            for weight in self.model.parameters():
                (weight.data if through_data else weight).copy_(values(weight.shape, seed))

    def load(self, seed, lacking, strict, assign, stray):
        # Tied names get equal values, since tensors of one shape do.
        state = {
            key: values(value.shape, seed).to(value.dtype)
            for key, value in self.model.state_dict().items()
            if key.partition(".")[0] not in lacking
        }
        try:
            return str(self.model.load_state_dict(state | ({"stray": IDS} if stray else {}), strict, assign))
        finally:
            if self.is_reference and "tie" in self.model.traits:  # `assign` loses it
                self.model.head.weight = self.model.embed.weight

    def copy(self):
        self.model = copy.deepcopy(self.model)

    def pickle(self):
        torch.save(self.model, file := io.BytesIO())
        assert b"loadguard." not in file.getvalue()
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    def forward(self, compiled):
        if compiled:
            torch.compiler.reset()
        return described((torch.compile(self.model, backend="eager") if compiled else self.model)(IDS))

    def step(self, name, arguments):
        """What the step gave, and what a program can see afterwards."""
        hook_calls.clear()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = getattr(self, name)(*arguments)
        except RuntimeError as error:
            result = "error", type(error).__name__, "" if arguments == (True,) else str(error)
        tensors, first = tensors_of(self.model), {}
        state = {key: (described(t), t.requires_grad, first.setdefault(id(t), key)) for key, t in tensors.items()}
        return {"result": result, "tensors": state, "random": torch.get_rng_state().sum(), "hooks": len(hook_calls)}


def described(tensor):
    is_garbage = tensor.is_meta or bool(tensor.isnan().any())
    return type(tensor), tensor.dtype, tensor.shape, None if is_garbage else tensor.tolist()


class Programs(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.program, self.guarded, self.seen, self.is_unwatched = [], Run(), [], []

    def do(self, name, *arguments):
        # A pickle holds nothing of ours, so the unfilled tensors in one are no longer known.
        is_lost = name == "pickle" and not loadguard.audit(self.guarded.model).ok
        self.is_unwatched.append(is_lost or any(self.is_unwatched))
        self.program.append((name, arguments))
        self.seen.append(self.guarded.step(name, arguments))

    @initialize(traits=st.frozensets(st.sampled_from(TRAITS)), on_meta=st.booleans())
    def build(self, traits, on_meta):
        self.do("build", tuple(sorted(traits)), on_meta)

    @rule(dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    def cast(self, dtype):
        self.do("cast", dtype)

    @rule(device=st.sampled_from(["cpu", "meta"]))
    def move(self, device):
        self.do("move", device)

    @rule(by_module=st.booleans())
    def to_empty(self, by_module):
        self.do("to_empty", by_module)

    @rule(seed=st.integers(0, 2), through_data=st.booleans())
    def initialise(self, seed, through_data):
        self.do("initialise", seed, through_data)

    @rule(
        seed=st.integers(0, 2),
        lacking=st.sampled_from([(), (), ("spare",), ("norm",), ("body", "again"), ("embed", "head")]),
        strict=st.booleans(),
        assign=st.booleans(),
        stray=st.sampled_from([False, False, True]),
    )
    def load(self, seed, lacking, strict, assign, stray):
        self.do("load", seed, lacking, strict, assign, stray)

    @rule(how=st.sampled_from(["copy", "pickle"]))
    def duplicate(self, how):
        self.do(how)

    @rule(compiled=st.sampled_from([False] * 7 + [True]))
    def forward(self, compiled):
        self.do("forward", compiled)

    def teardown(self):
        if not self.program:
            return
        self.do("forward", False)
        loadguard.uninstall()
        try:
            stock, reference = ([run.step(*step) for step in self.program] for run in (Run(), Run(is_reference=True)))
        finally:
            loadguard.install(strict=True)
        steps = zip(self.program, self.seen, stock, reference, self.is_unwatched, strict=True)
        for (name, _), guarded, alone, eager, is_unwatched in steps:
            for aspect in ("result", "tensors", "random", "hooks"):
                if alone[aspect] == eager[aspect]:
                    assert guarded[aspect] == alone[aspect], (name, aspect)
            result = guarded["result"]
            if name == "forward" and result[0] != "error" and not is_unwatched and result != eager["result"]:
                assert result[-1] is None, "a forward pass gave wrong values"
                assert all(held[0][-1] is None for key, held in guarded["tensors"].items() if key == "embed.weight")


def test_guarded_programs_equal_stock_wherever_that_is_right(guarded):
    gc.freeze()
    Programs.TestCase.settings = settings(max_examples=2 * settings().max_examples, stateful_step_count=8)
    Programs.TestCase().runTest()
