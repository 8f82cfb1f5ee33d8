"""Gradient checkpointing on real tiny models. The oracle is the same model with checkpointing off."""

import contextlib
import copy
import functools
import gc
import pickle
import sys
import warnings
from pathlib import Path

import pytest

import loadguard

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

from torch import nn  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from loadguard.catalogue import within  # noqa: E402
from loadguard.checkpointing.audit import findings  # noqa: E402

pytestmark = [pytest.mark.usefixtures("guarded"), pytest.mark.filterwarnings("ignore::FutureWarning")]

FLAG, FUNCTION = "gradient_checkpointing", "_gradient_checkpointing_func"
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**SMALL, "image_size": 8, "patch_size": 4}
TEXT = {**SMALL, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
IDS = torch.tensor([[3, 4, 5, 2]])
PIXELS = torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)
HAS_LAYER_FLAGS = within(transformers.__version__, ">=4.53")
HAS_DIFFUSERS_FUNCTION = within(diffusers.__version__, ">=0.33")


# Each builder gives a model, its inputs, and the path of its encoder or decoder.
def clip():
    model = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION))
    return model, {"pixel_values": PIXELS}, "vision_model.encoder" if hasattr(model, "vision_model") else "encoder"


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)), {"input_ids": IDS}, "model"


def gpt2():
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, vocab_size=32, bos_token_id=0, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config), {"input_ids": IDS}, "transformer"


def bert_decoder():
    model = transformers.BertLMHeadModel(transformers.BertConfig(**TEXT, is_decoder=True))
    return model, {"input_ids": IDS}, "bert.encoder"


def t5():
    config = transformers.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2)
    return transformers.T5ForConditionalGeneration(config), {"input_ids": IDS, "decoder_input_ids": IDS}, "decoder"


def autoencoder():
    return diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2), {"sample": PIXELS}, "decoder"


def unet():
    model = diffusers.UNet2DConditionModel(
        in_channels=3,
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=8,
        attention_head_dim=2,
    )
    return model, {"sample": PIXELS, "timestep": 1, "encoder_hidden_states": PIXELS[:, 0]}, "up_blocks.0"


def diffusion_transformer():
    model = diffusers.Transformer2DModel(2, 4, in_channels=3, num_layers=2, norm_num_groups=1)
    return model, {"hidden_states": PIXELS}, ""


BUILDERS = [clip, llama, gpt2, bert_decoder, t5, autoencoder, unet, diffusion_transformer]


class Step:
    """One training step: the gradients, the bytes saved for backward, and the leaves that ran again in backward."""

    def __init__(self, model, inputs):
        ran, sizes = [], []
        hooks = [
            module.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
            for name, module in model.named_modules()
            if not list(module.children())
        ]
        model.zero_grad()
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            loss = model(**inputs)[0].sin().sum()
        ran.clear()
        loss.backward()
        for hook in hooks:
            hook.remove()
        self.reran, self.saved = ran, sum(sizes)
        self.gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_checkpoints(model, inputs, plain):
    step = Step(model, inputs)
    assert step.reran
    assert step.saved < plain.saved
    torch.testing.assert_close(step.gradients, plain.gradients)
    assert findings(model) == []
    return step


def attributes(model):
    return {name: {k: v for k, v in vars(m).items() if FLAG in k} for name, m in model.named_modules()}


def kinds(model):
    return {finding.kind.removeprefix("checkpointing without ") for finding in findings(model)}


def enable(model, **options):
    if isinstance(model, diffusers.ModelMixin):
        model.enable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_enable(options or None)


def disable(model):
    if isinstance(model, diffusers.ModelMixin):
        model.disable_gradient_checkpointing()
    else:
        model.gradient_checkpointing_disable()


@pytest.fixture(autouse=True, scope="module")
def _libraries_out_of_sight():
    """Each install() looks through the live objects, which are nearly all the libraries' own."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _one_thread():
    """Tiny convolutions spend their time waiting for threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train_only(model, *parts):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in parts))


class Spy:
    """A checkpointing function, or with `context` an option for one, that counts its uses."""

    calls = 0

    def __call__(self, function, *args):
        self.calls += 1
        return checkpoint(function, *args, use_reentrant=False)

    def context(self):
        self.calls += 1
        return contextlib.nullcontext(), contextlib.nullcontext()


class Stack(nn.Module):
    """An encoder as remote code writes it."""

    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = False
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = self._gradient_checkpointing_func(layer, x) if self.gradient_checkpointing else layer(x)
        return x


class HardWired(nn.Module):
    def __init__(self):
        super().__init__()
        self.gradient_checkpointing = False
        self.layers = Stack().layers

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.gradient_checkpointing else layer(x)
        return x


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("where", ["stack", "model", "everywhere"])
def test_a_flag_set_by_hand_checkpoints_until_it_is_cleared(build, where):
    model, inputs, path = build()
    plain, before = Step(model, inputs), attributes(model)
    declared = [module for module in model.modules() if hasattr(module, FLAG)]
    modules = {"stack": [model.get_submodule(path)], "model": [model], "everywhere": declared}[where]
    for module in modules:
        module.gradient_checkpointing = True
    step = assert_checkpoints(model, inputs, plain)
    if where == "stack":
        weighted = [name for name in step.reran if list(model.get_submodule(name).parameters())]
        assert all(name.startswith(path) for name in weighted)
        assert len(set(weighted)) == len(weighted)
    for module in modules:
        module.gradient_checkpointing = False
    assert not Step(model, inputs).reran
    for name, left in attributes(model).items():
        assert left in (before[name], {**before[name], FLAG: False})


@pytest.mark.skipif(not HAS_LAYER_FLAGS, reason="layers have no flag yet")
@pytest.mark.parametrize("build", [clip, llama, gpt2, bert_decoder, t5])
def test_a_flag_on_one_layer_checkpoints_that_layer_although_the_cache_is_on(build):
    model, inputs, path = build()
    plain = Step(model, inputs)
    name, layers = next((n, m) for n, m in model.get_submodule(path).named_children() if isinstance(m, nn.ModuleList))
    layers[1].gradient_checkpointing = True
    assert all(leaf.startswith(f"{path}.{name}.1.") for leaf in assert_checkpoints(model, inputs, plain).reran)


@pytest.mark.parametrize("after_disable", [False, True])
def test_the_default_gives_gradients_behind_frozen_inputs(after_disable):
    model, inputs, path = clip()
    train_only(model, "q_proj")
    plain = Step(model, inputs)
    if after_disable:
        enable(model, use_reentrant=True)
        disable(model)
    model.get_submodule(path).gradient_checkpointing = True
    assert_checkpoints(model, inputs, plain)


def test_the_function_can_be_read_where_there_is_a_flag():
    model, _, path = clip()
    x = torch.ones(1, requires_grad=True)
    assert model.get_submodule(path)._gradient_checkpointing_func(torch.sin, x) == x.sin()
    assert not hasattr(nn.Linear(1, 1), FUNCTION)
    loadguard.uninstall()
    assert not hasattr(model.get_submodule(path), FUNCTION)


@pytest.mark.parametrize("build", [clip, llama, diffusion_transformer])
@pytest.mark.parametrize("way", ["built before", "flagged before", "stock pickle", "pickle", "deepcopy", "uninstall"])
def test_however_the_model_came_to_be(build, way, stock):
    with stock():
        model, inputs, path = build()
        plain = Step(model, inputs)
        if way in ("flagged before", "stock pickle"):
            model.get_submodule(path).gradient_checkpointing = True
        saved = pickle.dumps(model)
    if way == "stock pickle":
        model = pickle.loads(saved)
    elif way != "flagged before":
        model.get_submodule(path).gradient_checkpointing = True
    if way == "pickle":
        saved = pickle.dumps(model)
        assert b"loadguard" not in saved
        model = pickle.loads(saved)
    elif way == "deepcopy":
        model = copy.deepcopy(model)
    elif way == "uninstall":
        loadguard.uninstall()
    assert_checkpoints(model, inputs, plain)
    model.get_submodule(path).gradient_checkpointing = False
    assert way == "uninstall" or not Step(model, inputs).reran


@pytest.mark.parametrize("base", [nn.Module, transformers.PreTrainedModel])
@pytest.mark.parametrize("flag", [True, torch.ones(2)], ids=["bool", "tensor"])
def test_an_option_of_the_users_own_class_spreads_nowhere(base, flag):
    inner, config = llama()[0], transformers.PretrainedConfig()
    wrapper, before = (
        type("Wrapper", (base,), {})(*([] if base is nn.Module else [config])),
        attributes(inner),
    )
    wrapper.gradient_checkpointing = flag
    wrapper.inner = inner
    wrapper.gradient_checkpointing = flag
    assert attributes(inner) == attributes(copy.deepcopy(wrapper.train()).inner) == before


@pytest.mark.parametrize("build", BUILDERS)
def test_flags_that_are_cleared_and_put_back_in_one_loop_come_back(build):
    model = build()[0]
    enable(model)
    flagged, saved = [module for module in model.modules() if hasattr(module, FLAG)], []
    before = [module.gradient_checkpointing for module in flagged]
    for module in flagged:
        saved.append(module.gradient_checkpointing)
        module.gradient_checkpointing = False
    for module, was_on in zip(flagged, saved, strict=True):
        module.gradient_checkpointing = was_on
    assert [module.gradient_checkpointing for module in flagged] == saved == before


@pytest.mark.skipif(not HAS_LAYER_FLAGS, reason="layers have no flag yet")
def test_a_layer_that_is_kept_from_its_cache_pickles_without_our_name():
    model, inputs, _ = gpt2()
    plain = Step(model, inputs)
    model.transformer.h[1].gradient_checkpointing = True
    saved = pickle.dumps(model)
    assert b"loadguard" not in saved
    assert_checkpoints(pickle.loads(saved), inputs, plain)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="it was pickled by a later torch")
def test_such_a_layer_that_version_0_2_pickled_opens():
    file = Path(__file__).with_name("layer_pickled_by_0.2.0.pt")
    assert b"loadguard.patches._checkpointing_function" in file.read_bytes()
    x = torch.ones(1, requires_grad=True)
    assert torch.load(file, weights_only=False)._gradient_checkpointing_func(torch.sin, x) == x.sin()


def test_a_wrapper_that_checkpoints_by_itself_is_not_doubled():
    class Wrapper(nn.Module):
        def forward(self, **inputs):
            return self.run(inputs)

        def run(self, inputs):
            if self.gradient_checkpointing:
                return checkpoint(self.inner, use_reentrant=False, **inputs)
            return self.inner(**inputs)

    wrapper = Wrapper()
    wrapper.inner, inputs, _ = clip()
    wrapper.gradient_checkpointing = True
    reran = Step(wrapper, inputs).reran
    assert reran and len(reran) == len(set(reran))


def test_flags_of_other_libraries_are_left_alone():
    model = nn.Sequential(HardWired())
    model.gradient_checkpointing = True
    assert attributes(model)[""] == {FLAG: True}
    assert attributes(model)["0"] == {FLAG: False}


def test_a_forward_behind_a_bare_decorator_is_understood():
    def logged(function):
        return lambda self, x: function(self, x)

    model = type("Logged", (HardWired,), {"forward": logged(Stack.forward)})()
    plain = Step(model, {"x": PIXELS})
    model.gradient_checkpointing = True
    assert_checkpoints(model, {"x": PIXELS}, plain)
    assert FUNCTION in vars(model)


def test_a_function_from_a_mixin_is_used():
    class Mixin:
        _gradient_checkpointing_func = Spy()

    model = type("Mixed", (Stack, Mixin), {})()
    model.gradient_checkpointing = True
    assert Step(model, {"x": PIXELS}).reran
    assert Mixin._gradient_checkpointing_func.calls == 2


@pytest.mark.parametrize("order", [(FLAG, FUNCTION), (FUNCTION, FLAG)])
def test_a_function_set_by_hand_is_used(order):
    model, inputs, path = clip()
    plain, spy = Step(model, inputs), Spy()
    for name in order:
        setattr(model.get_submodule(path), name, {FLAG: True, FUNCTION: spy}[name])
    assert_checkpoints(model, inputs, plain)
    assert spy.calls == 2


def test_torch_checkpoint_set_by_hand_is_kept():
    model = Stack()
    model._gradient_checkpointing_func = checkpoint
    model.gradient_checkpointing = True
    assert model._gradient_checkpointing_func is checkpoint


@pytest.mark.skipif(not HAS_LAYER_FLAGS, reason="layers have no flag yet")
def test_a_choice_of_layers_is_kept():
    model, inputs, path = clip()
    encoder = model.get_submodule(path)
    encoder.layers[0]._gradient_checkpointing_func = Spy()
    encoder.layers[0].gradient_checkpointing = encoder.gradient_checkpointing = True
    assert not any(".layers.1." in f".{name}" for name in Step(model, inputs).reran)
    encoder.layers[0].gradient_checkpointing = False
    assert not Step(copy.deepcopy(model).train(), inputs).reran


def test_enable_wins_over_a_flag_and_disable_disables():
    model, inputs, path = clip()
    plain, spy = Step(model, inputs), Spy()
    model.get_submodule(path).gradient_checkpointing = True
    enable(model, use_reentrant=False, context_fn=spy.context)
    model.get_submodule(path).gradient_checkpointing = True
    assert_checkpoints(model, inputs, plain)
    assert spy.calls == 2
    disable(model)
    assert not Step(model, inputs).reran


@pytest.mark.parametrize("build", BUILDERS)
def test_enable_and_disable_leave_what_they_do_without_loadguard(build, stock):
    def states():
        model = build()[0]
        for switch in (enable, disable):
            switch(model)
            assert findings(model) == []
            yield {
                name: {key: getattr(value, "keywords", getattr(value, "__name__", value)) for key, value in own.items()}
                for name, own in attributes(model).items()
            }

    with stock():
        expected = list(states())
    assert list(states()) == expected


@pytest.mark.parametrize("build", [clip, llama, unet])
def test_forward_runs_none_of_our_code(build):
    model, inputs, _ = build()
    if build is llama:
        inputs["use_cache"] = False  # in transformers 4.49 the cache is a Module, which forward would build
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_globals.get("__name__", "")))
    try:
        model(**inputs)
    finally:
        sys.setprofile(None)
    assert "torch.nn.modules.linear" in files
    assert not [name for name in files if name.startswith("loadguard.") and "checkpointing" in name]


def test_compile_captures_a_checkpointed_model_that_sets_attributes():
    class Counting(Stack):
        def forward(self, x):
            self.last = x + 1
            return super().forward(x)

    model = Counting()
    plain = Step(model, {"x": PIXELS})
    for model.gradient_checkpointing in (False, True):
        model.zero_grad()
        del model.last
        torch.compile(model, fullgraph=True, backend="eager")(PIXELS)[0].sin().sum().backward()
        torch.testing.assert_close({name: p.grad for name, p in model.named_parameters()}, plain.gradients)
        assert torch.equal(model.last, PIXELS + 1)
    assert loadguard.status()["checkpointing-flag"] == "active"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_modules_look_and_trace_as_before(stock):
    model = nn.Sequential(nn.Linear(8, 8))
    with stock():
        names = dir(model)
    assert dir(model) == names
    scripted = (torch.jit.script(model), torch.jit.trace(model, PIXELS)) if hasattr(torch.jit, "script") else ()
    for traced in (*scripted, torch.fx.symbolic_trace(model)):
        assert torch.equal(copy.deepcopy(traced)(PIXELS), model(PIXELS))


class OldFormat:
    supports_gradient_checkpointing = _supports_gradient_checkpointing = True
    main_input_name = "x"

    def _set_gradient_checkpointing(self, module, value=False):
        if module is self.chosen:
            module.gradient_checkpointing = value

    def forward(self, x):
        return self.chosen(self.other(x))


def old_format(base, *args):
    model = type("Old", (OldFormat, base), {})(*args)
    model.chosen, model.other = Stack(), Stack()
    return model


@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_an_old_override_decides_which_modules_checkpoint(library):
    if library == "diffusers":
        model = old_format(diffusers.ModelMixin)
    else:
        model = old_format(transformers.PreTrainedModel, transformers.PretrainedConfig())
    train_only(model, "chosen")
    plain = Step(model, {"x": PIXELS})
    enable(model)
    assert all(name.startswith("chosen") for name in assert_checkpoints(model, {"x": PIXELS}, plain).reran)
    disable(model)
    assert not Step(model, {"x": PIXELS}).reran
    assert "_set_gradient_checkpointing" not in vars(model)


def old_format_clip():
    class Old(transformers.CLIPVisionModel):
        def _set_gradient_checkpointing(self, module, value=False):
            if type(module).__name__ == "CLIPEncoder":
                module.gradient_checkpointing = value

    return Old(transformers.CLIPVisionConfig(**VISION)), {"pixel_values": PIXELS}


def test_an_old_override_gets_the_options_given_to_transformers():
    model, inputs = old_format_clip()
    plain, spy = Step(model, inputs), Spy()
    enable(model, use_reentrant=False, context_fn=spy.context)
    assert_checkpoints(model, inputs, plain)
    disable(model)
    assert not Step(model, inputs).reran
    enable(model)
    assert_checkpoints(model, inputs, plain)
    assert spy.calls == 2


@pytest.mark.skipif(not within(transformers.__version__, ">=5.23"), reason="no such method yet")
def test_an_old_override_gets_every_n_layers():
    model, inputs = old_format_clip()
    plain = Step(model, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)  # as it would be if our wrapper passed for an override
        model.activation_checkpointing_enable(every_n_layers=2)
    assert all("layers.0." in name for name in assert_checkpoints(model, inputs, plain).reran)


@pytest.mark.skipif(not HAS_DIFFUSERS_FUNCTION, reason="enable takes no function yet")
def test_an_old_override_gets_the_function_given_to_diffusers():
    model, spy = old_format(diffusers.ModelMixin), Spy()
    plain = Step(model, {"x": PIXELS})
    model.enable_gradient_checkpointing(spy)
    assert_checkpoints(model, {"x": PIXELS}, plain)
    assert spy.calls == 2


@pytest.mark.parametrize("build", [clip, autoencoder])
def test_an_old_override_may_call_super(build):
    model, inputs, _ = build()
    plain = Step(model, inputs)

    class Old(type(model)):
        def _set_gradient_checkpointing(self, module, value=False):
            super()._set_gradient_checkpointing(module, value)

    model.__class__ = Old
    enable(model)
    assert_checkpoints(model, inputs, plain)
    disable(model)
    assert not Step(model, inputs).reran


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("where", ["stack", "model"])
def test_audit_tells_what_a_flag_does_without_loadguard(build, where):
    loadguard.uninstall()
    model, inputs, path = build()
    assert findings(model) == []
    model.get_submodule(path if where == "stack" else "").gradient_checkpointing = True
    try:
        expected = set() if Step(model, inputs).reran else {"effect"}
    except (AttributeError, TypeError):
        expected = {"function"}
    assert kinds(model) == expected


def test_audit_names_a_flag_that_nothing_reads():
    model, _, path = clip()
    model.get_submodule(path).gradient_checkpointing = True
    name, norm = next((name, m) for name, m in model.named_modules() if name.endswith("post_layernorm"))
    norm.gradient_checkpointing = True
    assert [(finding.kind, finding.name) for finding in findings(model)] == [("checkpointing without effect", name)]


def two_towers():
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=4))
    return model, {"input_ids": IDS, "pixel_values": PIXELS}, ""


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**TEXT),
        image_token_index=9,
        image_seq_length=4,
    )
    ids = torch.tensor([[9] * (4 if within(transformers.__version__, ">=4.47") else 1) + [3, 4]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": PIXELS}
    return transformers.LlavaForConditionalGeneration(config), inputs, ""


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("build", "trained"),
    [
        (clip, [""]),
        (clip, ["q_proj", "post_layernorm"]),
        (clip, ["q_proj", "class_embedding"]),
        (clip, ["q_proj", "pre_layrnorm"]),
        (clip, ["post_layernorm"]),
        (llama, ["q_proj", "lm_head"]),
        (llama, ["q_proj", "embed_tokens"]),
        (gpt2, ["c_attn", "ln_f"]),
        (t5, [".q.", "decoder.final_layer_norm"]),
        (t5, ["decoder.block", "encoder.final_layer_norm"]),
        (two_towers, ["text_model", "q_proj"]),
        (two_towers, ["text_model", "projection"]),
        (llava, ["layers.0.mlp.up_proj", "projector"]),
        (llava, ["layers.0.mlp.up_proj", "lm_head"]),
    ],
)
@pytest.mark.parametrize("reentrant", [True, False])
def test_audit_reports_frozen_inputs_exactly_when_gradients_are_lost(build, trained, reentrant):
    loadguard.uninstall()
    model, inputs, _ = build()
    train_only(model, *trained)
    model.register_forward_hook(lambda _, __, out: (out[0] + torch.zeros((), requires_grad=True),))
    plain = Step(model, inputs)
    model._set_gradient_checkpointing(True, functools.partial(checkpoint, use_reentrant=reentrant))
    gradients = Step(model, inputs).gradients
    lost = [name for name, gradient in gradients.items() if gradient is None and plain.gradients[name] is not None]
    assert kinds(model) == ({"gradient"} if lost else set())
    if lost:
        loadguard.install(strict=True)
        assert_checkpoints(model, inputs, plain)


def test_audit_accepts_frozen_embeddings_whose_output_needs_a_gradient():
    loadguard.uninstall()
    model, inputs, _ = llama()
    train_only(model, "q_proj")
    plain = Step(model, inputs)
    model._set_gradient_checkpointing(True, functools.partial(checkpoint, use_reentrant=True))
    assert kinds(model) == {"gradient"}
    model.enable_input_require_grads()
    assert_checkpoints(model, inputs, plain)


def test_audit_finds_starved_lora_adapters():
    loadguard.uninstall()
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(clip()[0], peft.LoraConfig(target_modules=["q_proj"]))
    model._set_gradient_checkpointing(True, functools.partial(checkpoint, use_reentrant=True))
    assert kinds(model) == {"gradient"}
    with pytest.warns(UserWarning, match="Gradients will be None"):
        assert not model(pixel_values=PIXELS)[0].requires_grad


def test_audit_sees_a_hard_wired_reentrant_call():
    loadguard.uninstall()
    model = nn.Sequential(nn.Linear(8, 8), HardWired())
    model[1].gradient_checkpointing = True
    assert findings(model) == []
    model[0].requires_grad_(False)
    assert kinds(model) == {"gradient"}
