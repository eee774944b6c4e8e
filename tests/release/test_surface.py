"""A program written against a release keeps working: later ones may only add."""

import json
from pathlib import Path

import pytest

from tests.release.surface import surface


def breaks(old, new, path=""):
    """What `new` lacks of `old`, or has changed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            else:
                yield f"{path}/{key} is gone"
    elif isinstance(old, list) and isinstance(new, list):
        if not still_serves(old, new):
            yield f"{path} was {old}, and is {new}"
    elif old != new:
        yield f"{path} was {old}, and is {new}"


def still_serves(old, new):
    """Columns and positional parameters keep their places, and a new parameter has a default."""
    if not old or isinstance(old[0], str):
        return new[: len(old)] == old
    before, now = ([p for p in side if p[1].startswith("POSITIONAL")] for side in (old, new))
    added = [p for p in new if p not in old]
    kept = all(p in new for p in old) and now[: len(before)] == before
    return kept and all(default is not None for _, _, default in added)


@pytest.mark.parametrize(
    "release", sorted(Path(__file__).parent.glob("*.json")), ids=lambda p: p.stem
)
def test_nothing_of_a_release_is_gone_or_changed(release):
    today = json.loads(json.dumps(surface()))
    assert list(breaks(json.loads(release.read_text()), today)) == []


def test_a_break_would_be_seen():
    x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "0"]
    old = {"f": [x, y], "status": 1, "keys": {"ops": None}}
    assert len(list(breaks(old, {"f": [y, x], "status": 0, "keys": {}}))) == 3
    assert list(breaks(old, old | {"f": [x, y, ["z", "KEYWORD_ONLY", None]]}))
    assert not list(breaks(old, old | {"f": [x, y, ["z", "KEYWORD_ONLY", "1"]], "more": 1}))
