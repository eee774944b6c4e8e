"""Decoding CANN's overflow records into readable descriptions."""

import struct
from dataclasses import dataclass

from adump.model.errors import DamageError
from adump.model.records import NO_ID

OLD_RECORD_BYTES = 2048
_MAGIC = b"\x5a" * 4
_STATUS_BITS = {
    0x8: "negation of the minimum integer",
    0x10: "integer arithmetic overflow",
    0x20: "floating-point overflow",
    0x80: "a negative float converted to unsigned",
    0x100: "overflow converting to float16",
    0x400: "cube accumulation overflow",
}
_CORE_FIELDS = ("thread", "pc_start", "para_base", "core", "block")
# By acc_type: the unit, and its fields between the five ids and the status.
_UNITS = {
    0: ("AI Core", _CORE_FIELDS),
    1: ("AI Vector Core", _CORE_FIELDS),
    2: ("AI CPU", ("cpu", "thread")),
    3: ("SDMA", ("thread", "source", "destination", "channel")),
}
_ADDRESSES = ("pc_start", "para_base", "source", "destination")


@dataclass(frozen=True, slots=True)
class Overflow:
    """The ids are those of the operator that overflowed, and not of the record's own file."""

    stream: int
    task: int
    words: str
    context: int = NO_ID


def decode(record: bytes, size: int) -> list[Overflow]:
    """The overflows that a record of `size` bytes reports, given its first 2,048."""
    try:
        if record.startswith(_MAGIC):
            return _new(record)
        if size == OLD_RECORD_BYTES:
            return _old(record)
    except struct.error:
        raise DamageError("its overflow record is cut short") from None
    if any(record):
        raise DamageError(f"its overflow record of {size:,} bytes has neither of the known layouts")
    return []


def _old(record: bytes) -> list[Overflow]:
    words = struct.unpack("<256Q", record)
    block, status = words[129:131]
    reports = (
        (0, words[64], f"overflow in an atomic add (DHA, status {words[64]:#x})"),
        (16, words[96], f"overflow in an atomic add (L2, status {words[96]:#x})"),
        (32, status, f"{_meaning(status)} (AI Core, block {block}, status {status:#x})"),
    )
    return [
        Overflow(min(words[at + 1], NO_ID), min(words[at + 2], NO_ID), text)
        for at, found, text in reports
        if found
    ]


def _new(record: bytes) -> list[Overflow]:
    _, version, valid, unit_number, _, _ = struct.unpack_from("<6I", record)
    if not valid:
        return []
    unit, names = _UNITS.get(unit_number, (f"unit {unit_number}", ()))
    on_core = names is _CORE_FIELDS
    status_words = 4 if on_core and version == 1 else int(bool(names))
    _, stream, task, _, context, *rest = struct.unpack_from(
        f"<{5 + len(names) + status_words}Q", record, 24
    )
    status = rest[len(names) :]
    facts = [unit]
    for name, value in zip(names, rest, strict=False):
        facts.append(f"{name} {value:#x}" if name in _ADDRESSES else f"{name} {value}")
    if status:
        facts.append(f"status {' '.join(map(hex, status))}")
    meaning = _meaning(status[0]) if on_core and len(status) == 1 else "overflow"
    words = f"{meaning} ({', '.join(facts)})"
    return [Overflow(min(stream, NO_ID), min(task, NO_ID), words, min(context, NO_ID))]


def _meaning(status: int) -> str:
    return " and ".join(words for bit, words in _STATUS_BITS.items() if status & bit) or "overflow"
