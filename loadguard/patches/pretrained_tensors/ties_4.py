"""transformers 4 ties by the config alone, and only the outermost model. The checkpoint has a say too."""

from __future__ import annotations

from torch import Tensor, nn

from loadguard.core import load
from loadguard.core.slots import Slot
from loadguard.core.subject import Subject
from loadguard.core.tensors import like, plain_torch, same_values
from loadguard.core.ties import Group, retied
from loadguard.patches import _transformers
from loadguard.report import Finding


def settle_ties(subject: Subject, loaded: set[str]) -> None:
    """Call this before the last `tie_weights()`, which may put a meta embedding in the place of a loaded head."""
    with plain_torch():
        members = {slot.name: slot.now() for slot in subject.ties.members if slot.name in loaded}
        for group in [] if subject.load.options.get("tie_word_embeddings") else list(subject.ties.groups):
            places = _places([members[name] for name in group if name in members])
            if len(places) > 1 and (apart := _join_or_part(subject, group, places)):
                subject.ties.groups.remove(group)
                subject.kept_apart += apart
                cause = "kept apart: the config ties them, but the checkpoint has different values"
                load.note_repairs(subject.model, (Finding("untied", slot.name, cause) for slot in apart))
        subject.retie()
    if loaded and _transformers.version_is("<4.56"):
        _tie_inner_heads(subject, loaded)


def _places(members: list[Slot]) -> list[Slot]:
    """Those with ordinary tensors. A module that is held under two names is one place."""
    return list({(id(m.module), m.key): m for m in members if type(m.tensor) in (Tensor, nn.Parameter)}.values())


def _join_or_part(subject: Subject, group: Group, places: list[Slot]) -> list[Slot]:
    """Each place with a tensor of its own, if their saved values differ."""
    are_separate = len({id(slot.tensor) for slot in places if not slot.tensor.is_meta}) == len(places)
    if are_separate and not subject.may_stay_empty and all(same_values(s.tensor, places[0].tensor) for s in places[1:]):
        for slot in places[1:]:  # here, or `retie` would read them once more
            if group[slot.name][0] is group[places[0].name][0]:
                slot.put(places[0].tensor)
        return []
    # The model's may have been copied over each other, drawn afresh, sent to disk or left to another rank.
    values = subject.fetch(slot.name for slot in places) if subject.fetch else {}
    if any(slot.name not in values or values[slot.name].shape != slot.tensor.shape for slot in places):
        return []
    first, *others = sorted(values.values(), key=Tensor.element_size)  # one may be kept in float32
    if all(same_values(other.to(first), first) for other in others):
        return []
    return [slot._replace(tensor=like(slot.tensor, values[slot.name].detach().to(slot.tensor))) for slot in places]


def _tie_inner_heads(subject: Subject, loaded: set[str]) -> None:
    """Before 4.56 a load ties only the outermost model, so an inner head that was saved as a tie comes back random."""
    saved = dict(subject.saved_now())
    filled = {id(tensor) for name, tensor in saved.items() if name in loaded}
    missing = [name for name, tensor in saved.items() if id(tensor) not in filled]
    if not missing:
        return
    tables = {saved[name].shape for name in loaded & saved.keys() if isinstance(subject.names[name][0], nn.Embedding)}
    inner = tuple(prefix for prefix, _ in _transformers.submodels(subject.model) if prefix)
    heads = [name for name in missing if name.startswith(inner) and saved[name].shape in tables]
    twin = {slot.name: slot.tensor for slot in subject.twin()} if heads else {}
    sources = {id(twin[name]): name for name in loaded & twin.keys()}
    repairs = []
    for name in heads:
        if source := sources.get(id(twin.get(name))):
            module, key = subject.names[name]
            module._parameters[key] = saved[source]
            repairs.append(retied(name))
    load.note_repairs(subject.model, repairs)
