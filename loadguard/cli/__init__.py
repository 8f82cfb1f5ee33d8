"""The `loadguard` command and the pytest plugin. Importing any of it imports no torch."""


class InputError(Exception):
    """Bad usage or unreadable input. The command prints the message and exits with 2."""
