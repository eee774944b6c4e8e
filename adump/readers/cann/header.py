"""The protobuf header of a CANN dump file. Only the fields that adump reads are declared."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from adump.model.errors import AdumpError, DamageError
from adump.model.limits import MAX_RANK
from adump.readers import payloads
from adump.readers.cann.names import NANO

_KIND = "a CANN dump"
_MOST_TENSORS = 1 << 16

# Each field is (number, type), with the type in a list if it repeats. Text is read as bytes, and
# enums as integers, so that bad UTF-8 or a newer CANN's values do not make the header unreadable.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Shape": {"dim": (1, ["uint64"])},
    "Range": {"dim_start": (1, "uint64"), "dim_end": (2, "uint64")},
    "Origin": {"name": (1, "bytes"), "output_index": (2, "uint32"), "format": (4, "int32")},
    "Output": {
        "data_type": (1, "int32"),
        "format": (2, "int32"),
        "shape": (3, "Shape"),
        "original_op": (4, "Origin"),
        "data": (5, "bytes"),
        "size": (6, "uint64"),
        "original_shape": (7, "Shape"),
        "sub_format": (8, "int32"),
        "address": (9, "uint64"),
        "dim_range": (10, ["Range"]),
        "arg_index": (12, "uint32"),
    },
    "Input": {
        "data_type": (1, "int32"),
        "format": (2, "int32"),
        "shape": (3, "Shape"),
        "data": (4, "bytes"),
        "size": (5, "uint64"),
        "original_shape": (6, "Shape"),
        "sub_format": (7, "int32"),
        "address": (8, "uint64"),
        "arg_index": (10, "uint32"),
        "input_type": (11, "uint32"),
    },
    "Scratch": {"data": (2, "bytes"), "size": (3, "uint64")},
    "Attribute": {"name": (1, "bytes"), "value": (2, "bytes")},
    "Header": {
        "version": (1, "bytes"),
        "dump_time": (2, "uint64"),
        "outputs": (3, ["Output"]),
        "inputs": (4, ["Input"]),
        "buffers": (5, ["Scratch"]),
        "op_name": (6, "bytes"),
        "attributes": (7, ["Attribute"]),
        "workspaces": (8, ["Scratch"]),
        "dfx_message": (9, "bytes"),
    },
}


@dataclass(frozen=True, slots=True)
class FileHeader:
    fields: Any
    end: int  # where the payloads begin
    file_size: int


@cache
def _message_class() -> Any:
    field_type = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="cann.proto", package="cann", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label=field_type.LABEL_OPTIONAL)
            if isinstance(kind, list):
                field.label, (kind,) = field_type.LABEL_REPEATED, kind
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".cann.{kind}"
            else:
                field.type = getattr(field_type, f"TYPE_{kind.upper()}")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("cann.Header"))


def read_header(path: Path) -> FileHeader:
    with payloads.opened(path) as file:
        if file.read(0, len(NANO)) == NANO:
            raise AdumpError(
                f'{path} is in CANN\'s "nano" container format, which adump does not read; '
                "convert it to .npy with msaccucmp"
            )
        encoded, size = payloads.prefixed_header(file, _KIND), file.size
    with payloads.parsing(path, _KIND):
        fields = _message_class().FromString(encoded)
    count = sum(map(len, (fields.inputs, fields.outputs, fields.buffers, fields.workspaces)))
    if not count and not fields.version:
        raise DamageError(f"{path} is not {_KIND}: its header describes nothing; copy it again")
    if count > _MOST_TENSORS:
        raise AdumpError(f"{path} has {count:,} tensors, past adump's limit of {_MOST_TENSORS:,}")
    for tensor in (*fields.inputs, *fields.outputs):
        if len(tensor.shape.dim) > MAX_RANK:
            payloads.checked_shape(tensor.shape.dim, f"{path}: a tensor")
    return FileHeader(fields, 8 + len(encoded), size)


def text(field: bytes) -> str:
    return field.decode(errors="replace")
