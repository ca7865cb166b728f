"""Exceptions and notices. Each message states the cause and the fix on one line."""

import sys


def escape_control_characters(text: str) -> str:
    """Return `text` on one line with control characters escaped, so that a file name cannot control the terminal."""
    line = text.replace("\n", " ")
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode() for character in line
    )


def print_notice(message: str) -> None:
    """Print `message` to stderr, to report something that a command selected or skipped automatically."""
    print("spq:", escape_control_characters(message), file=sys.stderr)


class SpqError(Exception):
    """The base class of spq's exceptions."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


class ConfigError(SpqError, ValueError):
    """A setting is misspelled or out of range."""


class UnsupportedModelError(SpqError, ValueError):
    """The model has an unsupported module, or the operation is not supported on a quantized model."""


class DataError(SpqError, ValueError):
    """Images or labels are missing, unreadable, or of the wrong type or shape."""


class ModelFileError(SpqError, ValueError):
    """A saved model or checkpoint cannot be found, fetched, read or written."""
