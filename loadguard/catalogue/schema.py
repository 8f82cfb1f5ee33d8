"""The shape of a catalogue entry."""

from __future__ import annotations

from typing import NamedTuple


def within(version: str, specifiers: str) -> bool:
    """Whether `version` meets PEP 440 `specifiers`. A development or local build counts as its release."""
    if not specifiers:
        return True
    from packaging.specifiers import SpecifierSet
    from packaging.version import Version

    return Version(version).base_version in SpecifierSet(specifiers)


class Library(NamedTuple):
    name: str  # the distribution
    package: str  # the module that holds __version__
    oldest: str  # the tested range, both ends included
    newest: str
    hook: str = ""  # if set, its targets are wrapped once this module is imported, not each after its own
    is_checked: bool = True  # False if `check` is not to fail a pin outside the range: few users meet its one patch

    @property
    def tested(self) -> str:
        return f">={self.oldest},<={self.newest}"

    def is_tested(self, version: str) -> bool:
        return within(version, self.tested)


class Gate(NamedTuple):
    """The versions of a library that behave in one way, for a wrapper that has to ask."""

    library: str
    versions: str


class Target(NamedTuple):
    """One function to wrap. Patches that share a function share its one wrapper, which asks which of them are on."""

    module: str
    path: str
    wrapper: str  # module:function in loadguard.patches, called as (wrapped, instance, args, kwargs)
    params: tuple[str, ...] = ()  # the parameters that the wrapper relies on
    versions: str = ""  # of the library that owns `module`: where this target is the one to wrap
    optional: bool = False  # a target that is absent or has another shape does not have the fault
    plain: bool = False  # for hot or compiled code: wrapper(original, switch) returns an ordinary function
    added: bool = False  # the class has no such attribute of its own: `wrapper` names the one to give it
    after: str = ""  # wrap it once this module is imported, and count it as that library's
    shortcut: bool = False  # for speed alone: optional, and wrapped on tested versions only
    imports_torch: bool = True  # False where its module is also imported by programs that have no use for torch
    custom: bool = False  # `wrapper` names a class that stands in for Wrap. It gets no arguments and imports no torch

    @property
    def is_temporary(self) -> bool:
        return not self.wrapper


def temporary(module: str, path: str, *params: str, versions: str = "", after: str = "") -> Target:
    """A name that a patch replaces only for a while. Its shape is checked all the same. `*` stands for many."""
    return Target(module, path, "", params, versions, after=after)


class Patch(NamedTuple):
    """One fault. Its reproduction is reproductions/<stem>.py."""

    id: str
    fault: str
    affected: dict[str, str]  # library -> specifiers. The fault is there if any one of them is met.
    targets: tuple[Target, ...]
    needs: tuple[str, ...] = ()  # patches that this one builds on, and is off without
    only_with: dict[str, str] | None = None  # further libraries, which must all meet their specifiers

    @property
    def stem(self) -> str:
        return self.id.replace("-", "_")

    @property
    def is_by_shape(self) -> bool:
        """Whether the form of a function, which only the installer sees, decides if the fault is there."""
        return all(target.optional for target in self.targets)

    def affects(self, versions: dict[str, str]) -> bool:
        """Whether a stack, given as library -> version, has the fault."""
        met = [name in versions and within(versions[name], spec) for name, spec in self.affected.items()]
        also = [name in versions and within(versions[name], spec) for name, spec in (self.only_with or {}).items()]
        return any(met) and all(also)
