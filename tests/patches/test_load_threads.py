"""Loads in threads, and the state of the process after them."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")
nn = torch.nn

from diffusers.configuration_utils import register_to_config  # noqa: E402

from loadguard.reproductions import tiny  # noqa: E402
from loadguard.reproductions.tiny import components, require_same, trained  # noqa: E402

pytestmark = pytest.mark.usefixtures("guarded")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TIMEOUT = 60
hooks = threading.local()


def pause(stage):
    getattr(hooks, stage, lambda: None)()


class Text(tiny.custom_base()):
    def __init__(self, config):
        super().__init__(config)
        pause("building")
        self.proj = nn.Linear(4, 4)
        self.register_buffer("steps", torch.arange(4) / 3, persistent=False)
        self.post_init()


class Image(diffusers.ModelMixin, diffusers.ConfigMixin):
    @register_to_config
    def __init__(self, width=4):
        super().__init__()
        pause("building")
        self.proj = nn.Linear(width, width)


@pytest.fixture(params=[Text, Image])
def load(request, tmp_path):
    model_class = request.param
    eager = trained(Text(Text.config_class()) if model_class is Text else Image())
    eager.save_pretrained(tmp_path)

    def run(dtype=torch.float16, **stages):
        vars(hooks).update(stages)
        try:
            model = model_class.from_pretrained(tmp_path, torch_dtype=dtype, low_cpu_mem_usage=True)
        finally:
            vars(hooks).clear()
        assert torch.equal(model.proj.weight, eager.proj.weight.to(dtype))
        return model

    run()  # whatever a first load imports and sets up
    return run


def process_state():
    base = vars(transformers.PreTrainedModel)
    return (
        *(torch.get_default_dtype(), torch.empty(0).device, torch.linspace, torch.set_default_dtype),
        *(nn.Module.register_parameter, base["tie_weights"], base["init_weights"], dict(vars(nn.init))),
        getattr(transformers.modeling_utils, "_init_weights", None),
    )


def test_many_loads_in_mixed_dtypes_equal_the_same_loads_in_sequence(tmp_path):
    gpt2 = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, n_positions=4)
    jobs = []
    for index, model in enumerate([tiny.clip(), trained(transformers.GPT2LMHeadModel(gpt2)), tiny.stable_diffusion()]):
        model.save_pretrained(tmp_path / str(index))
        jobs += [(type(model), tmp_path / str(index), dtype) for dtype in (*DTYPES, None)]

    def run(job):
        return job[0].from_pretrained(job[1], low_cpu_mem_usage=True, **({"torch_dtype": job[2]} if job[2] else {}))

    expected = [run(job) for job in jobs]
    before, interval = process_state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            loaded = list(pool.map(run, jobs * 3))
    finally:
        sys.setswitchinterval(interval)
    for got, want in zip(loaded, expected * 3, strict=True):
        for name, model in components(want).items():
            require_same(components(got)[name], model)
    assert process_state() == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_load_leaves_the_process_as_it_was(load, error):
    def fail():
        raise error

    before = process_state()
    with pytest.raises(error):
        load(building=fail)
    assert process_state() == before
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load).result(TIMEOUT)


def during_a_load(load, action):
    """Run `action` in this thread while another is in the middle of a constructor."""
    building, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, building=lambda: building.set() or done.wait(TIMEOUT))
        assert building.wait(TIMEOUT)
        try:
            return action()
        finally:
            done.set()
            loading.result(TIMEOUT)


def test_a_bystander_gets_real_initialised_parameters(load):
    layer = during_a_load(load, lambda: nn.Linear(8, 8))
    assert 0 < layer.weight.abs().max() < 1


def test_a_download_does_not_wait_for_someone_elses_build(load, tmp_path, monkeypatch):
    def find_config(*args, **kwargs):
        reached.set()
        return real(*args, **kwargs)

    tiny.clip().save_pretrained(tmp_path / "clip")
    reached, real = threading.Event(), transformers.configuration_utils.cached_file
    with ThreadPoolExecutor(1) as pool:

        def start_another():
            monkeypatch.setattr(transformers.configuration_utils, "cached_file", find_config)
            pool.submit(transformers.CLIPModel.from_pretrained, tmp_path / "clip")
            return reached.wait(TIMEOUT / 2)

        assert during_a_load(load, start_another)


@pytest.mark.parametrize("was_there_before", [False, True])
def test_a_constructor_can_wait_for_a_load_in_another_thread(load, was_there_before):
    def load_in_a_thread():
        assert pool.submit(load, torch.bfloat16).result(TIMEOUT).proj.weight.dtype == torch.bfloat16

    with ThreadPoolExecutor(1) as pool:
        if was_there_before:
            pool.submit(int).result()
        assert load(building=load_in_a_thread).proj.weight.dtype == torch.float16


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_is_forked_during_a_load_is_clean(load):
    before = process_state()

    def child():
        torch.set_num_threads(1)
        assert process_state() == before
        load(torch.float32)

    def fork():
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(TIMEOUT / 2)
        return process.exitcode

    assert during_a_load(load, fork) == 0
