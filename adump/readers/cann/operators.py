"""A CANN dump file, of data or of an exception, or the files of FFTS+ slices, as an operator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from adump.model import dtypes
from adump.model.blocks import box_shape
from adump.model.errors import DamageError
from adump.model.operator import Operator
from adump.model.records import NO_ID, ExceptionInfo, Status, Task, TensorType
from adump.model.tensor import Tensor
from adump.readers import payloads
from adump.readers.cann import slices
from adump.readers.cann.header import FileHeader, read_header, text
from adump.readers.cann.kernel_json import Kernel
from adump.readers.cann.names import SLICE_SUFFIX, FileName, Place
from adump.readers.cann.slices import Cuts, Piece
from adump.readers.cann.tensors import Payload, TensorReader, payloads_of, with_format
from adump.readers.layouts import to_logical
from adump.readers.overrides import ANY, Overrides


@dataclass(frozen=True, slots=True)
class DumpFile:
    path: Path
    name: FileName
    place: Place
    kernels: Sequence[Kernel] = ()  # those that an exception dump may be of


def bare_operator(name: FileName, place: Place) -> Operator:
    """The operator as far as the names of its file and folder describe it."""
    device = place.device if name.device == NO_ID else name.device
    return Operator(
        index=0,
        type=name.type,
        name=name.name,
        step=place.step,
        rank=device if place.rank is None and device != NO_ID else place.rank,
        task=None if name.task == NO_ID else Task(device, name.task, name.stream, name.context),
        additional_info=dict(name.details),
        start_ns=None if name.is_dated else nanoseconds(name.time),
        thread=None if name.thread == NO_ID else name.thread,
    )


def nanoseconds(microseconds: int) -> int | None:
    return microseconds * 1000 if 0 < microseconds * 1000 < 2**63 else None


def is_exception(name: FileName, place: Place, header: FileHeader) -> bool:
    return bool(header.fields.dfx_message.strip()) or place.exceptions or name.is_exception


def read_operator(files: Sequence[DumpFile], overrides: Overrides, alone: bool) -> Operator:
    """The operator in one file, or in its slices' files. A slice opened `alone` is not joined."""
    contents = [_Content(file, overrides) for file in files]
    first, damage = contents[0], list[str]()
    op, fields = bare_operator(files[0].name, files[0].place), first.header.fields
    op = replace(
        op,
        name=text(fields.op_name) or op.name or files[0].path.name,
        arguments={text(item.name): text(item.value) for item in fields.attributes},
        start_ns=op.start_ns or nanoseconds(fields.dump_time),
        notes=first.notes,
    )
    found = [(payload, first.pieces[slot].tensor) for slot, payload in first.payloads.items()]
    if files[0].name.thread != NO_ID and not alone:
        found = list(_joined(contents, damage))
    if len(files) > 1:
        op = replace(
            op,
            name=SLICE_SUFFIX.sub("", op.name),
            thread=None,
            arguments={key: value for key, value in op.attrs.items() if key != slices.ATTRIBUTE},
            notes=(*op.notes, f"it is joined from {len(files)} FFTS+ slices"),
        )
    for content in contents:
        if content.damage:
            causes = "; ".join(content.damage[: payloads.MOST_DAMAGE])
            damage.append(f"{causes} (in {content.file.path.name}; copy it again)")
    op = payloads.with_tensors(op, [_logical(*item, overrides) for item in found])
    op = replace(op, damage="; ".join(damage[: payloads.MOST_DAMAGE]))
    if not first.failed:
        return op
    notes = [*op.notes, "CANN writes device memory that it cannot read as zeros"]
    if unknown := {*overrides.dtypes, *overrides.shapes} - {ANY, *(p.key for p, _ in found)}:
        notes.append(f"it has no tensor called {' or '.join(sorted(unknown))}")
    exception = exception_of(op, "Device exception", text(fields.dfx_message).strip())
    return replace(op, status=Status.FAILED, exception=exception, notes=tuple(notes))


def exception_of(op: Operator, kind: str, message: str) -> ExceptionInfo:
    ids = asdict(op.task) if op.task else {}
    thread = NO_ID if op.thread is None else op.thread
    return ExceptionInfo(**ids, thread_id=thread, type=kind, message=message)


class _Content:
    """One file's tensors as they are stored, by role and index."""

    def __init__(self, file: DumpFile, overrides: Overrides) -> None:
        self.file, self.header = file, read_header(file.path)
        self.failed = is_exception(file.name, file.place, self.header)
        self.damage: list[str] = []
        self.notes: tuple[str, ...] = ()
        found = {(p.type, p.index): p for p in payloads_of(file.path, self.header, self.damage)}
        self.payloads = dict(sorted(found.items()))
        reader = TensorReader(file.path, overrides, self.failed, self._dtypes(), self.damage)
        sliced = file.name.thread != NO_ID
        self.cuts = Cuts.of(file.path, self.header.fields) if sliced else Cuts()
        self.pieces = {}
        for slot, payload in self.payloads.items():
            box = self.cuts.box(*slot, payload.fields, file.name.thread) if sliced else None
            tensor = reader.tensor(payload, payload.dims if box is None else box_shape(box))
            self.pieces[slot] = Piece(tensor, box, payload.dims)

    def _dtypes(self) -> dict[str, str]:
        """The dtypes from the kernel's description, if all that it may be agree on them."""
        offers = [kernel.dtypes(self.header) for kernel in self.file.kernels]
        names = " or ".join(kernel.file for kernel in self.file.kernels[: payloads.MOST_DAMAGE])
        if any(offer != offers[0] for offer in offers):
            self.notes = (f"its kernel may be that of {names}; keep one beside it to get dtypes",)
        elif offers and offers[0]:
            self.notes = (f"the dtypes that it lacks are from {names}, where they fit",)
            return offers[0]
        return {}


def _joined(contents: Sequence[_Content], damage: list[str]) -> Iterator[tuple[Payload, Tensor]]:
    """The whole tensors. Pieces that make up none, as workspaces do, get further indices."""
    first, count = contents[0], len(contents)
    numbers = [content.file.name.slice_number for content in contents]
    output = [c.pieces[slot] for c in contents if (slot := (TensorType.OUTPUT, 0)) in c.pieces]
    expected = first.cuts.slice_instance_num
    if count > 1 and not any(piece.box for piece in output):  # boxes show a gap by themselves
        expected = max(expected, numbers[-1] + 1)
    whole = count >= expected and all(c.pieces.keys() == first.pieces.keys() for c in contents)
    if not whole:
        cause = f"only {count} of its {expected}" if count < expected else "unlike"
        damage.append(f"it has {cause} FFTS+ slices beside {first.file.path.name}; copy them all")
    apart = []
    for slot, payload in first.payloads.items():
        pieces = [content.pieces[slot] for content in contents if slot in content.pieces]
        tensor = None
        try:
            if whole and payload.type is not TensorType.WORKSPACE:
                tensor = slices.join(pieces, first.cuts.axes(*slot), output)
                _check_size(tensor, payload, count)
        except DamageError as error:
            damage.append(f"{pieces[0].tensor.label} in {first.file.path.name}: {error}")
            tensor = None
        if tensor is None and count > 1:
            named = zip(numbers, pieces, strict=False)
            tensor, *rest = (
                replace(p.tensor, name=f"{payload.key} of slice {n}") for n, p in named
            )
            apart += [(payload, other) for other in rest]
        yield payload, tensor or pieces[0].tensor
    used = {role: sum(slot[0] is role for slot in first.pieces) for role in TensorType}
    for payload, tensor in apart:
        yield payload, replace(tensor, index=used[payload.type])
        used[payload.type] += 1


def _check_size(joined: Tensor | None, payload: Payload, count: int) -> None:
    """A slice's original shape may be the whole tensor's, and so show that one is missing."""
    original = list(payload.fields.original_shape.dim)
    decoded = joined and joined.dtype_name != dtypes.BYTES
    if joined and decoded and count > 1 and original and joined.size < math.prod(original):
        raise DamageError(f"its FFTS+ slices do not fill {original}; copy the missing files")


def _logical(payload: Payload, tensor: Tensor, overrides: Overrides) -> Tensor:
    reshaped = payload.key in overrides.shapes or not payload.dims
    if payload.type is TensorType.WORKSPACE or tensor.dtype_name == dtypes.BYTES:
        return tensor
    if reshaped and tensor.shape != payload.dims:
        return tensor
    return to_logical(with_format(tensor, payload, overrides), payload.key, overrides.axes)
