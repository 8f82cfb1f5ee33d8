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

    def is_tested(self, version: str) -> bool:
        return within(version, f">={self.oldest},<={self.newest}")


class Target(NamedTuple):
    """One function to wrap."""

    module: str
    path: str
    wrapper: str  # a name in the patch's file, called as wrapt calls it: (wrapped, instance, args, kwargs)
    params: tuple[str, ...] = ()  # the parameters that the wrapper relies on
    versions: str = ""  # of the library that owns `module`: where this target is the one to wrap
    optional: bool = False  # a target that is absent or has another shape does not have the fault
    plain: bool = False  # for hot or compiled code: wrapper(original, switch) returns an ordinary function
    added: bool = False  # the class has no such attribute: `wrapper` names the descriptor to give it


class Patch(NamedTuple):
    """One fault. Its fix is patches/<stem>.py and its reproduction is reproductions/<stem>.py."""

    id: str
    fault: str
    affected: dict[str, str]  # library -> specifiers. The fault is there if any one of them is met.
    targets: tuple[Target, ...]
    needs: tuple[str, ...] = ()  # patches that this one builds on
    only_with: dict[str, str] | None = None  # further libraries, which must all meet their specifiers

    @property
    def stem(self) -> str:
        return self.id.replace("-", "_")

    def affects(self, versions: dict[str, str]) -> bool:
        """Whether a stack, given as library -> version, has the fault."""
        met = [name in versions and within(versions[name], spec) for name, spec in self.affected.items()]
        also = [name in versions and within(versions[name], spec) for name, spec in (self.only_with or {}).items()]
        return any(met) and all(also)
