"""transformers 4 ties by the config alone, and only the outermost model. The checkpoint has a say too."""

from __future__ import annotations

from torch import Tensor, nn

from loadguard.catalogue.behaviours import TIES_THE_ROOT_ONLY
from loadguard.core.loading import loader_call
from loadguard.core.model.slots import Slot
from loadguard.core.model.ties import Group, retied, was_replaced
from loadguard.core.tensors import plain_torch
from loadguard.gates import holds, is_on
from loadguard.patches.transformers import library
from loadguard.patches.transformers.repair import PretrainedRepair


def settle_ties(repair: PretrainedRepair, loaded: set[str]) -> None:
    """Call this before the last `tie_weights()`, which may put a meta embedding in the place of a loaded head."""
    with plain_torch():
        members = {name: slot.now() for name, slot in repair.ties.members.items() if name in loaded}
        if not repair.awaits_broadcast:
            repair.ties.retie()  # which joins those that came with equal values
        for group in [] if repair.call.options.get("tie_word_embeddings") else repair.ties.groups:
            places = _places([members[name] for name in group if name in members])
            if len(places) > 1 and not _were_joined(repair, group, places):
                _keep_apart_if_they_differ(repair, group, places)
        repair.ties.retie()
    if vars(repair.model.config).get("scale_decoder_outputs") is False and is_on("config-settings"):
        _tie_unsaved_head(repair, loaded)
    if loaded and holds(TIES_THE_ROOT_ONLY):
        _tie_inner_heads(repair, loaded)


def _tie_unsaved_head(repair: PretrainedRepair, loaded: set[str]) -> None:
    """transformers 5 may tie a head without scaling its input, which the config of version 4 cannot say."""
    head = repair.model.get_output_embeddings()
    for slot in [slot for name, slot in repair.names.items() if slot.module is head and name not in loaded]:
        if slot.key == "weight":
            slot.put(repair.model.get_input_embeddings().weight)
            loader_call.log(repair.model, [retied(slot.name)])


def _places(members: list[Slot]) -> list[Slot]:
    """Those with ordinary tensors. A module that is held under two names is one place."""
    return list({(id(m.module), m.key): m for m in members if type(m.tensor) in (Tensor, nn.Parameter)}.values())


def _were_joined(repair: PretrainedRepair, group: Group, places: list[Slot]) -> bool:
    """Whether each had its own value in memory, and these were found equal."""
    # One shard may be assigned and the next copied, and `retie` does not compare a tensor that was only copied into.
    own = [slot for slot in places if not slot.tensor.is_meta and was_replaced(slot.tensor, *group[slot.name])]
    were_separate = len({id(slot.tensor) for slot in own}) == len(places)
    return were_separate and not repair.awaits_broadcast and len({id(slot.current()) for slot in places}) == 1


def _keep_apart_if_they_differ(repair: PretrainedRepair, group: Group, places: list[Slot]) -> None:
    """The model's values may have been copied over each other, drawn afresh, sent to disk or left to another rank."""
    values = repair.fetch(slot.name for slot in places) if repair.fetch else {}
    if all(slot.name in values and values[slot.name].shape == slot.tensor.shape for slot in places):
        loader_call.log(repair.model, repair.ties.keep_apart(group, places, [values[slot.name] for slot in places]))


def _tie_inner_heads(repair: PretrainedRepair, loaded: set[str]) -> None:
    """Before 4.56 a load ties only the outermost model, so an inner head that was saved as a tie comes back random."""
    saved = dict(repair.saved_now())
    filled = {id(tensor) for name, tensor in saved.items() if name in loaded}
    missing = [name for name, tensor in saved.items() if id(tensor) not in filled]
    if not missing:
        return
    tables = {
        saved[name].shape for name in loaded & saved.keys() if isinstance(repair.names[name].module, nn.Embedding)
    }
    inner = tuple(prefix for prefix, _ in library.submodels(repair.model) if prefix)
    heads = [name for name in missing if name.startswith(inner) and saved[name].shape in tables]
    twin = {slot.name: slot.tensor for slot in repair.twin()} if heads and repair.twin else {}
    sources = {id(twin[name]): name for name in loaded & twin.keys()}
    repairs = []
    for name in heads:
        if source := sources.get(id(twin.get(name))):
            repair.names[name].put(saved[source])
            repairs.append(retied(name))
    loader_call.log(repair.model, repairs)
