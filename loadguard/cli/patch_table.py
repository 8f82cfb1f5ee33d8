"""The table of patches in the docs: `python -m loadguard.cli.patch_table > docs/patches.md`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loadguard.catalogue import LIBRARIES, PATCHES, Patch

PAGE = """\
# Patches

<!-- Generated from loadguard/catalogue by: python -m loadguard.cli.patch_table > docs/patches.md -->

Each patch covers one fault, and is applied only to the versions that have it. Its id goes into `install(only=...)`,
`install(skip=...)`, `LOADGUARD_SKIP` and `loadguard probe`. [Guarding pinned versions in CI](ci.md) shows how to find
the ones that concern you.

{patches}

"By shape" means that the patch looks at the function it would wrap, and stays off unless that has the faulty form.

## Tested versions

Past the newest version, a patch stays on as long as the function that it wraps still fits.

{libraries}
"""


def page() -> str:
    patches = [
        (f"`{patch.id}`", _as_text(patch.fault), _affected(patch), ", ".join(f"`{need}`" for need in patch.needs))
        for patch in PATCHES.values()
    ]
    libraries = [(library.name, library.oldest, library.newest) for library in LIBRARIES.values()]
    return PAGE.format(
        patches=_table(("Patch", "Fault", "Affected", "Builds on"), patches),
        libraries=_table(("Library", "Oldest", "Newest"), libraries),
    )


def _affected(patch: Patch) -> str:
    text = " or ".join(f"`{name}{versions}`" for name, versions in patch.affected.items())
    if patch.only_with:
        text += ", with " + " and ".join(f"`{name}{versions}`" for name, versions in patch.only_with.items())
    return f"{text}, by shape" if patch.is_by_shape else text


def _as_text(sentence: str) -> str:
    """Escape what Markdown would take for markup, as in __init__, outside code spans."""
    parts = sentence.split("`")
    parts[::2] = [part.replace("__", r"\_\_").replace("*", r"\*").replace("<", r"\<") for part in parts[::2]]
    return "`".join(parts).replace("|", r"\|")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    print(page(), end="")
