"""tox.ini runs what the catalogue claims."""

import configparser
import re
from pathlib import Path

import pytest

from loadguard.catalogue import LIBRARIES, PATCHES, Gate, behaviours, library_of, within

TOX = configparser.ConfigParser(interpolation=None)
TOX.read(Path(__file__).parents[1] / "tox.ini")
STACKS = {
    name.removeprefix("testenv:"): dict(re.findall(r"(\S+)==(\S+)", section["deps"]))
    for name, section in TOX.items()
    if name.startswith("testenv:") and name != "testenv:lint"
}


def pins(library):
    return {stack[library] for stack in STACKS.values() if library in stack}


def gates():
    yield from (gate for gate in vars(behaviours).values() if isinstance(gate, Gate))
    for patch in PATCHES.values():
        yield from patch.affected.items()
        yield from (patch.only_with or {}).items()
        yield from ((library_of(target.module).name, target.versions) for target in patch.targets)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_the_tested_range_is_the_range_of_the_pins(library):
    assert {library.oldest, library.newest} <= pins(library.name)
    assert all(map(library.is_tested, pins(library.name)))


@pytest.mark.parametrize(("name", "gate"), sorted({gate for gate in gates() if gate[1]}))
def test_each_gate_is_run_from_inside_and_from_each_tested_side(name, gate):
    library = LIBRARIES[name]
    assert any(within(version, gate) for version in pins(name))
    for clause in gate.split(","):
        if not (within(library.oldest, clause) and within(library.newest, clause)):
            assert {within(version, clause) for version in pins(name)} == {True, False}


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_some_stack_has_each_fault(patch):
    assert any(map(patch.affects, STACKS.values()))


def test_every_stack_is_in_the_default_run_or_under_the_label():
    listed = re.findall(r"[\w-]+", TOX["tox"]["env_list"] + " " + TOX["tox"]["labels"])
    assert set(STACKS) <= set(listed)
