"""Errors that are written for people."""

import traceback


class InvalidError(ValueError):
    """Something that a user wrote cannot be used. The message names the cause and the cure."""


class UnsupportedError(InvalidError):
    """A pod has a field or key that we do not understand."""


class SetupError(Exception):
    """A program cannot start. The message names the cause and the cure."""


def located(bug: Exception) -> str:
    """Says what was raised and where, without its message, which may name any tenant's pod."""
    *_, (frame, line) = traceback.walk_tb(bug.__traceback__)
    return f"{type(bug).__name__} in {frame.f_code.co_qualname}, line {line}"
