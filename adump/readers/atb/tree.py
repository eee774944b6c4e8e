"""ATB's folders as a dump: devices are ranks, rounds are steps, and layers are parents."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from adump.model.dump import Dump, Operators
from adump.model.errors import collecting
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.readers import folders
from adump.readers.atb import names
from adump.readers.atb.operators import OperatorReader
from adump.readers.atb.rounds import Name, Round, Rounds
from adump.readers.atb.statistics import read_statistics
from adump.readers.overrides import Overrides


def open_atb(
    root: Path, files: Mapping[Path, str], overrides: Overrides, problems: list[str]
) -> Dump:
    top, rounds, left_out = names.absolute(root.parent if root in files else root), Rounds(), []
    tensors = [path for path, kind in files.items() if kind == names.FORMAT]
    for path in (path for path, kind in files.items() if kind != names.FORMAT):
        with collecting(problems):
            rows = read_statistics(path, problems)
            rounds.add_rows(names.absolute(path).parent, rows)
            if path == root and any(row.saved for row in rows):  # their files lie beside it
                beside = folders.walk(top, [], follow_links=overrides.follow_links)
                layers = {row.operation[0] for row in rows}
                tensors = [
                    p for p in beside if p.parts[len(top.parts)] in layers and names.slot_of(p)
                ]
    for path in map(names.absolute, tensors):
        slot = names.slot_of(path)
        if slot and (slot.role is TensorType.INPUT or slot.after):
            rounds.add_file(path.parent.parent, slot, problems)
        else:  # an output's memory before it was written
            left_out.append(path.relative_to(top).as_posix())
    listed: list[tuple[Round, Name, int | None]] = []
    for found in rounds.in_order():
        indices: dict[Name, int] = {}
        for name in _operations(found, top):
            indices[name] = len(listed)
            listed.append((found, name, indices.get(name[:-1])))

    def load(index: int) -> Operator:
        found, name, parent = listed[index]
        op = OperatorReader(found, name, top, overrides.follow_links).operator()
        return replace(op, index=index, parent=parent)

    ops = Operators(len(listed), load)
    return Dump(root, names.FORMAT, ops, problems=problems, left_out=left_out)


def _operations(found: Round, top: Path) -> list[Name]:
    """In the order of their ids. A layer that was not dumped still stands above its operations."""
    above = {name[:depth] for name in found.operations for depth in range(1, len(name))}
    opened = (
        n for n in above - found.operations.keys() if found.folder.joinpath(*n).is_relative_to(top)
    )
    return sorted([*found.operations, *opened], key=lambda name: [*map(folders.natural, name)])
