"""Keeping adump's troubles out of the program, and letting the program's own interrupts through."""

import contextlib
import sys
import traceback
import warnings
from collections.abc import Iterator

from adump.model.errors import AdumpWarning


def warn(message: str) -> None:
    """Warn. Where warnings are errors, the warning is shown and not raised."""
    try:
        warnings.warn(message, AdumpWarning, stacklevel=3)
    except AdumpWarning as warning:
        caller = sys._getframe(1)
        with contextlib.suppress(ValueError):  # the program has closed its stderr
            warnings.showwarning(warning, AdumpWarning, caller.f_code.co_filename, caller.f_lineno)


def is_interrupt(error: BaseException) -> bool:
    """Whether an exception is the program's, though it came up inside adump.

    A signal handler may raise any type, as a timeout does. Its frame is known by its argument,
    which is the frame that it interrupted.
    """
    if not isinstance(error, Exception):
        return True
    # The first frame holds the error. Reading its locals would tie the two in a cycle, which
    # keeps the program's tensors alive.
    for frame, _ in traceback.walk_tb(error.__traceback__ and error.__traceback__.tb_next):
        code = frame.f_code
        for name in code.co_varnames[: code.co_argcount + 1]:  # one more, for `*args`
            value = frame.f_locals.get(name)
            given = value if type(value) is tuple else (value,)
            if frame.f_back is not None and any(item is frame.f_back for item in given):
                return True
    return False


@contextlib.contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress`, except for what a signal handler raises, such as TimeoutError."""
    try:
        yield
    except kinds as error:
        pass_on_interrupt(error)


def pass_on_interrupt(error: Exception) -> None:
    """For code that catches any `Exception`: raise this one again if it is the program's."""
    if is_interrupt(error):
        raise error
