import contextlib
import gc
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import loadguard

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking one failed load takes minutes
)
settings.register_profile("sample", settings.get_profile("quick"), max_examples=9)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, phases=list(Phase), max_examples=2000
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _no_patches_left():
    yield
    loadguard.uninstall()


@pytest.fixture
def guarded():
    """Every patch is on, and torch.empty gives NaN so that uninitialised memory is never right by luck."""
    torch = pytest.importorskip("torch")
    gc.freeze()  # install() looks through the live objects for models
    loadguard.install(strict=True)
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def stock(guarded):
    """`with stock():` runs the libraries alone inside a guarded test."""

    @contextlib.contextmanager
    def unguarded():
        loadguard.uninstall()
        try:
            yield
        finally:
            loadguard.install(strict=True)

    return unguarded
