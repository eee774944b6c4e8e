"""Choosing operators: by patterns of names, and by sets of steps or ranks."""

import fnmatch
import re
from collections.abc import Iterable

from adump.model.errors import invalid
from adump.model.validation import as_list, integer, text


class Patterns:
    """Names, each either exact or a shell pattern such as `layer*/conv`."""

    def __init__(self, field: str, patterns: str | Iterable[str]) -> None:
        self.patterns = tuple(text(field, item) for item in as_list(patterns))
        self._match = re.compile("|".join(map(fnmatch.translate, self.patterns)) or "(?!)").match

    def each(self) -> list["Patterns"]:
        return [Patterns("a pattern", pattern) for pattern in self.patterns]

    def __contains__(self, name: str) -> bool:
        return name in self.patterns or self._match(name) is not None

    def __str__(self) -> str:
        return ", ".join(self.patterns)


class Numbers:
    """Steps or ranks: a number, some numbers, or text such as `0|5|10-20`."""

    def __init__(self, field: str, numbers: str | int | Iterable[int]) -> None:
        if isinstance(numbers, str):
            self.ranges = [_range(field, part, numbers) for part in re.split("[|,]", numbers)]
        elif isinstance(numbers, range) and numbers.step == 1:
            self.ranges = [numbers]
        else:
            self.ranges = [range(n := integer(field, item, 0), n + 1) for item in as_list(numbers)]

    def __contains__(self, number: int | None) -> bool:
        return number is not None and any(number in span for span in self.ranges)

    def __str__(self) -> str:
        return "|".join(
            f"{span.start}-{span.stop - 1}" if span.stop - span.start > 1 else str(span.start)
            for span in self.ranges
        )


def _range(field: str, part: str, whole: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part)
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise invalid(field, whole, "numbers and rising ranges, such as 0|5|10-20")
    return range(int(match[1]), int(match[2] or match[1]) + 1)
