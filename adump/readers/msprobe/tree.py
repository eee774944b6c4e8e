"""msprobe's folders: for each step and rank, a dump.json with its stacks and its module tree."""

import bisect
import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from adump.model.dump import Dump, Operators
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.operator import Operator
from adump.model.records import CallSite
from adump.model.traits import Traits
from adump.readers import folders, payloads
from adump.readers.msprobe import in_place
from adump.readers.msprobe.records import read_record
from adump.readers.overrides import Overrides

_FOLDER = re.compile(r"(/step(?P<step>[0-9]{1,18}))?(/rank(?P<rank>[0-9]{0,9})|/proc[0-9]+)?$")
_MODULE = re.compile(
    r"(?P<kind>Module|Cell)\.((?P<path>.*)\.)?(?P<type>[^.]+)"
    r"\.(?P<phase>forward|backward|parameters_grad)(\.[0-9]+)?"
)
_API = re.compile(r"(?P<type>.+)\.[0-9]+\.(?P<phase>forward|backward)")
_UNINITIALISED = re.compile(r"\.(new_)?empty(_like|_strided|_with_format)?\.[0-9]+\.forward$")
_FRAME = re.compile(r"File (.{0,4096}?), line ([0-9]{1,9}), in ([^,\n]*),?\s*(.*)", re.DOTALL)
_FRAMEWORK = re.compile(r"-packages/(torch|torch_npu|mindspore)/|/msprobe/")


@dataclass(frozen=True, slots=True)
class _ListedCall:
    name: str
    parent: int | None  # among the calls of the same file
    module: str


@dataclass(frozen=True, slots=True)
class _Content:
    about: dict[str, str]
    records: dict[str, Any]
    stacks: dict[str, Any]
    calls: list[_ListedCall]
    overwritten: dict[str, set[in_place.Key]]
    problems: list[str]


def open_msprobe(
    root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
) -> Dump:
    # A long run's files would not fit in memory together, so only the latest few stay parsed.
    content_of = lru_cache(maxsize=4)(partial(_read, follow_links=overrides.follow_links))
    parts, counts, about = [], [], dict[str, str]()
    places = {path: _rank_and_step(path) for path in files}
    for path in sorted(files, key=lambda path: (places[path][0] or 0, places[path][1])):
        with collecting(problems):
            content = content_of(path.absolute())
            problems += content.problems
            parts.append((path.absolute(), *places[path]))
            counts.append(len(content.calls))
            about = content.about | about
    starts = [0, *itertools.accumulate(counts)]

    def load(index: int) -> Operator:
        at = bisect.bisect_right(starts, index) - 1
        path, rank, step = parts[at]
        content = content_of(path)
        if len(content.calls) != counts[at]:
            raise DamageError(f"{path} changed while it was being read; open it again")
        call = content.calls[index - starts[at]]
        op = Operator(
            index,
            _type_of(call.name),
            call.name,
            step=step,
            rank=rank,
            parent=None if call.parent is None else starts[at] + call.parent,
            call_site=_call_site(content.stacks, call.name),
            module=call.module,
            context=_traits(call.name).stored(),
        )
        try:
            op = read_record(op, content.records[call.name], path.parent, overrides.follow_links)
            return in_place.marked(op, content.overwritten.get(call.name, ()))
        except AdumpError as error:
            return replace(op, damage=f"its record in {path} is damaged: {error}")

    return Dump(root, "msprobe", Operators(starts[-1], load), about, problems)


def _rank_and_step(path: Path) -> tuple[int | None, int]:
    match = _FOLDER.search(os.path.abspath(path.parent))  # noqa: PTH100
    assert match is not None
    return int(match["rank"]) if match["rank"] else None, int(match["step"] or 0)


def _json(path: Path) -> dict[str, Any]:
    with payloads.parsing(path, "valid JSON"):
        found = json.loads(path.read_bytes())
    if not isinstance(found, dict):
        raise DamageError(f"{path} is not msprobe's: it holds no JSON object")
    return found


def _read(path: Path, follow_links: bool) -> _Content:
    dump = _json(path)
    if not isinstance(records := dump.get("data"), dict):
        raise DamageError(f'{path} is not an msprobe dump: it has no "data"; check the path')
    problems: list[str] = []
    if _is_reordered(dump):
        problems.append(
            f"{path} has had its keys sorted or reordered, which loses the order of the calls; "
            "use the file that msprobe wrote"
        )

    def beside(name: str) -> dict[str, Any]:
        other = path.with_name(name)
        with collecting(problems):  # msprobe leaves a file empty if it has nothing to put there
            if folders.has_file(path.parent, other, follow_links) and other.stat().st_size:
                return _json(other)
        return {}

    stacks = {}
    for key, entry in beside("stack.json").items():
        match entry:
            case [list(names), list(frames)]:
                stacks.update({name: frames for name in names if isinstance(name, str)})
            case list(frames):
                stacks[key] = frames
    about = {key: dump[key] for key in ("task", "level", "framework") if type(dump.get(key)) is str}
    calls = _calls(records, beside("construct.json"))
    parents = {call.name: calls[call.parent].name for call in calls if call.parent is not None}
    overwritten = in_place.overwritten_inputs(records, parents)
    return _Content(about, records, stacks, calls, overwritten, problems)


def _is_reordered(dump: dict[str, Any]) -> bool:
    """msprobe writes "task" before "data", and the calls in the order in which they ended."""
    keys, calls = list(dump), list(dump["data"])
    swapped = "task" in keys and keys.index("data") < keys.index("task")
    return swapped and len(calls) > 1 and ("dump_data_dir" in keys or calls == sorted(calls))


def _calls(records: dict[str, Any], tree: dict[str, Any]) -> list[_ListedCall]:
    """The calls in the order in which they began. msprobe lists a module once it has ended."""
    calls: list[_ListedCall] = []
    # For each name seen, recorded or not: the parent call and module of its children.
    inside: dict[str, tuple[int | None, str]] = {}
    for recorded in records:
        chain: dict[str, None] = {}
        name = recorded
        while name and name not in inside and name not in chain:
            chain[name] = None
            above = tree.get(name)
            above = above[0] if isinstance(above, list) and above else above  # with a micro-step
            name = above if isinstance(above, str) else ""
        parent, module = inside.get(name, (None, ""))
        for name in reversed(chain):
            if match := _MODULE.fullmatch(name):
                module = match["path"] or ""
            if name in records:
                calls.append(_ListedCall(name, parent, module))
                parent = len(calls) - 1
            inside[name] = parent, module
    return calls


def _type_of(name: str) -> str:
    """`Functional.conv2d` or `Module.Conv2d`, followed by the phase unless it is forward."""
    if match := _MODULE.fullmatch(name):
        kind = f"{match['kind']}.{match['type']}"
    elif match := _API.fullmatch(name):
        kind = match["type"]
    else:
        return name
    return kind if match["phase"] == "forward" else f"{kind}.{match['phase']}"


def _traits(name: str) -> Traits:
    # A backward call also reads what the forward call saved, which msprobe does not record.
    backward = _type_of(name).endswith((".backward", ".parameters_grad"))
    return Traits(computes=not _UNINITIALISED.search(name), unseen_inputs=backward)


def _call_site(stacks: dict[str, Any], name: str) -> CallSite | None:
    """The innermost frame outside the framework. A backward call has that of its forward one."""
    frames = stacks.get(name) or stacks.get(re.sub(r"\.backward\b", ".forward", name)) or ()
    innermost = None
    for frame in frames:
        if isinstance(frame, str) and (match := _FRAME.match(frame)):
            site = CallSite(match[1], int(match[2]), match[3], match[4].strip())
            if not _FRAMEWORK.search(site.file):
                return site
            innermost = innermost or site
    return innermost
