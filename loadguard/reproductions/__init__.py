"""One small offline reproduction per patch, shared by `loadguard probe` and the test suite.

`<stem>.reproduce(folder)` gets an empty folder. It returns if the libraries behave, raises `Wrong` on a silently
wrong result, and lets a library's crash through. A missing library is a `ModuleNotFoundError`, and anything else that
keeps it from running is `CannotRun`. It installs nothing and leaves the process as it found it.
"""


class Wrong(Exception):
    """Nothing was raised, and the result is wrong."""


class CannotRun(Exception):
    """This machine or stack cannot run the reproduction."""
