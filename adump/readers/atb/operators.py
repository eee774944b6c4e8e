"""One ATB operation, from its folder and its rows of statistics, as an operator."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from adump.model import dtypes
from adump.model.errors import AdumpError, DamageError, collecting
from adump.model.limits import MAX_NESTING
from adump.model.operator import Operator
from adump.model.records import TensorType
from adump.model.tensor import OVERWRITTEN, Tensor
from adump.model.traits import Traits
from adump.readers import folders, payloads
from adump.readers.atb.names import Slot
from adump.readers.atb.rounds import Name, Operation, Round
from adump.readers.atb.statistics import Listed
from adump.readers.atb.tensors import read_tensor

_COLLECTIVE = re.compile("AllReduce|AllGather|AllToAll|ReduceScatter|Broadcast|LinearParallel|Recv")


class OperatorReader:
    def __init__(self, owner: Round, name: Name, top: Path, follow_links: bool) -> None:
        self._round, self._name, self._top, self._follow_links = owner, name, top, follow_links
        self._folder = owner.folder.joinpath(*name)
        self._operation = owner.operations.get(name, Operation())
        self._damage: list[str] = []

    def operator(self) -> Operator:
        tensors: dict[tuple[TensorType, int], Tensor] = {}
        for slot in sorted({*self._operation.files, *self._operation.rows}):
            tensor = replace(self._tensor(slot), type=slot.role, index=slot.index_)
            if before := tensors.get(slot[:2]):
                tensor = replace(before, after=tensor)
            elif slot.role is TensorType.INPUT and slot.after:
                tensor = replace(tensor, attrs={**tensor.attrs, OVERWRITTEN: True})
            tensors[slot[:2]] = tensor
        kind, ids = self._name[-1].partition("_")[2], self._round.device_and_pid
        traits = Traits(computes=bool(tensors), collective=bool(_COLLECTIVE.search(kind)))
        # With both files and rows, each shows what the other lost.
        if not (self._operation.files and self._operation.rows):
            self._damage += self._gaps()
            traits = traits._replace(may_lack_inputs=True)
        op = Operator(
            0,
            kind,
            "/".join(self._name),
            step=self._round.step,
            rank=ids[0] if ids else None,
            arguments=self._parameters(),
            additional_info={"pid": str(ids[1])} if ids else {},
            module=self._name[0],
            context=traits.stored(),
            damage="; ".join(self._damage[: payloads.MOST_DAMAGE]),
        )
        return payloads.with_tensors(op, list(tensors.values()))

    def _gaps(self) -> Iterator[str]:
        """ATB numbers an operation's tensors from 0, so a number that is left out was lost."""
        numbers: dict[tuple[TensorType, bool], set[int]] = defaultdict(set)
        for slot in {*self._operation.files, *self._operation.rows}:
            numbers[slot.role, slot.after].add(slot.index_)
        if (
            TensorType.INPUT,
            False,
        ) in numbers:  # then those saved again afterwards may be only some
            numbers.pop((TensorType.INPUT, True), None)
        for (role, after), found in sorted(numbers.items()):
            for index in sorted(set(range(len(found))) - found)[:1]:
                what = str(self._folder / Slot(role, index, after).file)
                if not self._operation.files:
                    what = f"the row of statistics for {role.word} {index} of {self._folder}"
                yield f"{what} is missing, though {role.word} {max(found)} is there; copy it again"

    def _tensor(self, slot: Slot) -> Tensor:
        path, row = self._folder / slot.file, self._operation.rows.get(slot)
        try:
            if slot in self._operation.files:
                return _checked(read_tensor(path, self._top, self._follow_links), row, path)
            assert row is not None
            if row.saved and self._round.has_files:
                raise DamageError(
                    f"{path} is missing, though the statistics list it; copy it again"
                )
            return row.tensor
        except AdumpError as error:
            self._damage.append(str(error))
            return replace(row.tensor if row else Tensor(dtypes.BYTES, (0,)), note=str(error))

    def _parameters(self) -> dict[str, Any]:
        path = self._folder / "op_param.json"
        with collecting(self._damage), payloads.parsing(path, "valid JSON"):
            if folders.has_file(self._top, path, self._follow_links):
                found = json.loads(payloads.small_file(path).strip() or "null")
                found = found if isinstance(found, dict) else {"param": found} if found else {}
                if _depth(found) >= MAX_NESTING:
                    raise ValueError(f"it is nested more than {MAX_NESTING} deep")
                return dict(found)
        return {}


def _depth(value: Any) -> int:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, items), default=0)


def _checked(tensor: Tensor, row: Listed | None, path: Path) -> Tensor:
    """A file's tensor, held against its row. One without data takes the row's statistics."""
    if row is None or dtypes.BYTES in (tensor.dtype_name, row.tensor.dtype_name):
        return tensor
    if tensor.signature != row.tensor.signature:
        raise DamageError(
            f"{path} holds {tensor.signature}, but the statistics say {row.tensor.signature}; copy "
            "both again"
        )
    return tensor if tensor.has_data else replace(row.tensor, note=tensor.note)
