"""Reading a child's command line: whether it starts Python, and whether the hooks will reach it."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

STARTUP = str(Path(__file__).with_name("startup"))

_PYTHON = re.compile(r"python[\d.]*|torchrun")
_SHELL = re.compile(r"(ba|da|k|z)?sh")
_RUNS = re.compile(r"-\w*c")  # the option of a shell that a script follows
_SKIPS_STARTUP = re.compile(r"-[bBdiOPqsuvx]*[EIS]\w*")
_KEEPS_PATH = re.compile(rf"\$\{{?PYTHONPATH|{re.escape(STARTUP)}")
_CLEARS = ("-", "-i", "--ignore-environment")  # options of `env`
_UNSETS = ("unset", "-u")


class Command(NamedTuple):
    words: list[str]

    @classmethod
    def of(cls, args: Any, shell: bool = False) -> "Command":
        """From what `Popen` takes. The text that a shell is given is split into words too."""
        words = [_text(word) for word in (args if isinstance(args, list | tuple) else [args])]
        if shell:
            words = ["sh", "-c", *words]
        found: list[str] = []
        while words:
            is_script = len(found) > 1 and _is(_SHELL, found[-2]) and _RUNS.fullmatch(found[-1])
            word = words.pop(0)
            if is_script:
                words[:0] = _split(word)
                word = ";"
            found.append(word)
        return cls(found)

    @property
    def starts_python(self) -> bool:
        return any(map(_is_python, self.words))

    @property
    def is_helper(self) -> bool:
        """Inductor's workers only compile, and live as long as the program."""
        return any("_inductor/compile_worker" in word for word in self.words)

    @property
    def is_detached(self) -> bool:
        """Whether a shell leaves it running in the background."""
        return "&" in self.words and "wait" not in self.words

    def without_hooks(self) -> Iterator[str]:
        """Each way in which it keeps Python from running the `sitecustomize` of `STARTUP`."""
        for at, word in enumerate(self.words):
            previous = self.words[at - 1] if at else ""
            if word.startswith("PYTHONPATH=") and not _KEEPS_PATH.search(word):
                yield "with a PYTHONPATH of its own (add `:$PYTHONPATH` to it)"
            elif word == "PYTHONPATH" and previous in _UNSETS:
                yield "with no PYTHONPATH"
            elif word in _CLEARS and Path(previous).name == "env" and self.starts_python:
                yield "with an empty environment"
            elif _is_python(word):
                skipping = filter(_SKIPS_STARTUP.fullmatch, _options(self.words[at + 1 :]))
                yield from (f"as `python {option}`" for option in skipping)
                if not at:  # the other words are its arguments
                    return


def _options(words: Sequence[str]) -> Iterator[str]:
    """Python's own options, among the words that follow it."""
    return takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words)


def _is_python(word: str) -> bool:
    if word.startswith("-"):
        return False
    # A compiler is given the folder of Python's headers, which has the same name.
    return word == sys.executable or (_is(_PYTHON, word) and not os.path.isdir(word))  # noqa: PTH112


def _is(program: re.Pattern[str], word: str) -> bool:
    return bool(program.fullmatch(word.rpartition("/")[2]))


def _text(word: Any) -> str:
    return os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word)


def _split(line: str) -> list[str]:
    words = shlex.shlex(line, posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # a quote that is not closed
        return line.split()
