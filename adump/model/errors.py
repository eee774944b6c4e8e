"""The errors and warnings that adump raises on purpose."""

import contextlib
import difflib
import warnings
from collections.abc import Iterable, Iterator

from adump.model.codes import INVALID_PARAMETER


class AdumpError(Exception):
    """Something adump was asked to do cannot be done. `code` is CANN's number, if it has one."""

    exit_code = 2

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class DamageError(AdumpError):
    """Bytes of a dump are missing or fail their checksum."""

    cause = ""  # how a tensor is damaged, for a caller that names the tensor itself


def damaged(tensor: str, cause: str) -> DamageError:
    error = DamageError(f"{tensor} is damaged: {cause}")
    error.cause = cause
    return error


class AdumpWarning(UserWarning):
    """The program can continue, but its dump or result may not be what the user expects."""


class Caveat(str):
    """A note that makes a match less certain. A diff's summary counts only notes of this type."""


def invalid(field: str, value: object, allowed: str) -> AdumpError:
    """The error for a bad setting: the field, its value and what is allowed."""
    return AdumpError(f"{field} is {value!r}, but must be {allowed}", INVALID_PARAMETER)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A ' Did you mean ...?' sentence to append to a message, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def return_code(error: BaseException) -> int:
    """CANN's code for an error, or 0 if it has none."""
    return (error.code or 0) if isinstance(error, AdumpError) else 0


@contextlib.contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Add the message of an `AdumpError` to `problems`, and continue after the block."""
    try:
        yield
    except AdumpError as error:
        problems.append(str(error))


def warn(message: str) -> None:
    warnings.warn(message, AdumpWarning, stacklevel=3)
