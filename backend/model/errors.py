"""Errors meant for people. Each message names the cause and, where there is one, the fix."""


class CorralError(Exception):
    """Refused or failed: exit status 1."""


class UsageError(CorralError):
    """A value that cannot be read: exit status 2."""
