"""Shortening text to a column's width."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

_GAP = ".."
_PART = re.compile(r"([^./ ]*)([./ ]|$)")  # a word of a path, and the separator after it
_SHORTEST_WORD = 8
_MOST_PARTS = 40  # a text of more is no name


def clip(text: str, width: int) -> str:
    """Shorten text to `width` by cutting out its middle, since names differ most at their ends."""
    if len(text) <= width:
        return text
    head = (width - 2) // 3
    return f"{text[:head]}{_GAP}{text[head + 2 - width :]}"


def shorten_names(names: Iterable[str], width: int) -> dict[str, str]:
    """A short form for each name that is too long, which keeps what tells it from the others."""
    long = [name for name in dict.fromkeys(names) if len(name) > width]
    shared = Counter(word for name in long for word in {w for w, _ in _PART.findall(name)})
    common = {word for word, count in shared.items() if 2 * count > len(long)}
    found = {name: _shorten(name, width, common) for name in long}
    alike = defaultdict(list)
    for name, short in found.items():
        alike[short].append(name)
    for group in (group for group in alike.values() if len(group) > 1):
        start = len(os.path.commonprefix(group))  # noqa: RUF071
        found |= {name: _around(name, start, width) for name in group}
    return found


def _shorten(name: str, width: int, common: set[str]) -> str:
    """Leave out the words that most names have, then cut long words, then leave out the others.

    A word with a digit is never left out: it is the number of a layer.
    """
    parts: list[tuple[str, str] | None] = [part for part in _PART.findall(name) if any(part)]
    if len(parts) > _MOST_PARTS:
        return clip(name, width)
    words = {at: part[0] for at, part in enumerate(parts) if part}
    plain = [at for at, word in words.items() if not re.search(r"\d", word)]

    def leave_out(places: Iterable[int]) -> None:
        for at in places:
            if len(_joined(parts)) > width:
                parts[at] = None

    # The longest word says most, and what follows a slash is the operator's own name.
    kept = max(words.values(), key=len), name.rpartition("/")[2]
    leave_out(at for at in plain if words[at] in common and words[at] not in kept)
    for at in sorted(words, key=lambda at: -len(words[at])):
        if (part := parts[at]) and (excess := len(_joined(parts)) - width) > 0:
            parts[at] = clip(part[0], max(len(part[0]) - excess, _SHORTEST_WORD)), part[1]
    leave_out(at for at in plain if at < len(parts) - 1)
    return clip(_joined(parts), width)


def _joined(parts: list[tuple[str, str] | None]) -> str:
    text = ""
    for part in parts:
        text = text + "".join(part) if part else text.rstrip(".") + _GAP
    return text


def _around(name: str, start: int, width: int) -> str:
    """The name from a little before `start`, where it parts from its like."""
    start = min(max(start - width // 8, 0), len(name) + len(_GAP) - width)
    if start <= len(_GAP):
        return clip(name, width)
    rest, room = name[start:], width - len(_GAP)
    return _GAP + (
        rest
        if len(rest) <= room
        else rest[: room // 2] + _GAP + rest[room // 2 + len(_GAP) - room :]
    )
