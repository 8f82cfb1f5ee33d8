"""One model: build the reference, then load it every way, first stock and then guarded."""

import contextlib
import functools
import logging.handlers
import random
import tempfile

import numpy
import torch

import loadguard
from benchmarks.sweep.compare import Reference
from benchmarks.sweep.hollow import HollowLoad, HollowWeights, is_hollow

RIGHT, WRONG, CRASHED, REFUSED, FALSE_ALARM = VERDICTS = ("right", "wrong", "crashed", "refused", "false alarm")
_MOST_SAVED_BYTES = 256 << 20


class TooLarge(Exception):
    pass


def attempt(function, *args):
    """(result, None), or (None, error)."""
    try:
        return function(*args), None
    except Exception as error:  # noqa: BLE001  Other people's constructors raise anything, and that is a result.
        return None, error


def described(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def _seed():
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def _eager(suite, name, steps):
    build = suite.builder(name, steps)
    _seed()
    with HollowWeights():
        model = build()
    if suite.is_saved:
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        if size > _MOST_SAVED_BYTES:
            raise TooLarge(f"{size >> 20} MB after shrinking")
        _seed()
        model = build()  # small enough to build in full
    _train(model)
    return build, Reference(model)


def _train(model):
    """Give the saved tensors values that no initialiser would, so that one that was not loaded shows."""
    pattern = torch.rand(1021) + 0.5
    never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    for index, (name, tensor) in enumerate(model.state_dict().items()):
        is_cheap = not is_hollow(tensor) and tensor.numel() <= 1 << 20
        if is_cheap and tensor.is_floating_point() and name not in never_saved:
            values = (pattern + index).repeat(tensor.numel() // len(pattern) + 1)[: tensor.numel()]
            tensor.copy_(values.view(tensor.shape))
            vars(tensor.untyped_storage()).clear()


def _assign(build, reference):
    with torch.device("meta"):
        model = build()
    model.load_state_dict(reference.model.state_dict(), assign=True)
    return model


def _to_empty(build, reference):
    with torch.device("meta"):
        model = build()
    with HollowLoad():
        model.to_empty(device="cpu")
        model.load_state_dict(reference.state)
    return model


def _from_pretrained(folder, reference):
    torch.use_deterministic_algorithms(True)  # torch.empty gives NaN
    try:
        return type(reference.model).from_pretrained(folder)
    finally:
        torch.use_deterministic_algorithms(False)


def _hooks(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


def _outcome(load, reference):
    """((verdict, detail), model)."""
    _seed()
    model, error = attempt(load, reference)
    if error is not None:
        return (REFUSED if isinstance(error, loadguard.LoadError) else CRASHED, described(error)), None
    if differences := reference.differences(model):
        return (WRONG, f"{len(differences)}: {'; '.join(differences[:2])}"), model
    return (RIGHT, ""), model


@contextlib.contextmanager
def _listening(level):
    logger, heard = logging.getLogger("loadguard"), logging.handlers.BufferingHandler(1000)
    level_before = logger.level
    logger.setLevel(level)
    logger.addHandler(heard)
    try:
        yield heard.buffer
    finally:
        logger.removeHandler(heard)
        logger.setLevel(level_before)


def _guarded_outcome(way, load, reference, stock, stock_rng):
    """A wrong model that `audit` names counts as refused. Any word or trace where stock was right is a false alarm."""
    # to_empty rightly reports the saved buffers that it kept: it cannot know that a load will follow.
    with _listening(logging.WARNING if way == "to_empty" else logging.INFO) as records:
        (verdict, detail), model = _outcome(load, reference)
    stock_was_right = stock[0] == RIGHT
    if model is None:
        return FALSE_ALARM if verdict == REFUSED and stock_was_right else verdict, detail
    report = loadguard.audit(model)
    if verdict == WRONG:
        return WRONG if report.ok else REFUSED, detail
    if not report.ok:
        return FALSE_ALARM, str(report)[:240]
    if _hooks(model) != _hooks(reference.model):
        return FALSE_ALARM, "a hook is left on the model"
    if stock_was_right and records:
        return FALSE_ALARM, f"logged: {records[0].getMessage()[:240]}"
    if stock_was_right and not torch.equal(torch.get_rng_state(), stock_rng):
        return FALSE_ALARM, "the random generator is not where stock leaves it"
    return RIGHT, ""


def build_reference(suite, name):
    """((a function that builds the model, the reference), None), or (None, error)."""
    for steps in suite.sizes:
        built, error = attempt(_eager, suite, name, steps)
        if error is None or isinstance(error, TooLarge):
            break
    return built, error


def run_trial(suite, name):
    """{"loads": {way: {"stock": (verdict, detail), "guarded": ...}}}, or {"unbuilt": why}. Leaves loadguard on."""
    built, error = build_reference(suite, name)
    if error is not None:
        return {"unbuilt": described(error)}
    build, reference = built
    with tempfile.TemporaryDirectory() as folder:
        if not suite.is_saved:
            ways = {"assign": functools.partial(_assign, build), "to_empty": functools.partial(_to_empty, build)}
        elif error := attempt(reference.model.save_pretrained, folder)[1]:
            return {"unbuilt": f"save_pretrained: {described(error)}"}
        else:
            ways = {"from_pretrained": functools.partial(_from_pretrained, folder)}
        stock = {way: (_outcome(load, reference)[0], torch.get_rng_state()) for way, load in ways.items()}
        loadguard.install(strict=True)
        guarded = {way: _guarded_outcome(way, load, reference, *stock[way]) for way, load in ways.items()}
    return {"loads": {way: {"stock": stock[way][0], "guarded": guarded[way]} for way in ways}}
