"""Errors that are written for people."""


class InvalidError(ValueError):
    """Something that a user wrote cannot be used. The message names the cause and the cure."""


class UnsupportedError(InvalidError):
    """A pod has a field or key that we do not understand."""


class SetupError(Exception):
    """A program cannot start. The message names the cause and the cure."""
