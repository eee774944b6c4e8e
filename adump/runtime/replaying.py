"""Replaying a dump: choosing what runs how, and passing new results on."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from adump.builders.launch import exception_info
from adump.kernels.expected import Reference, Unchecked
from adump.kernels.registry import References
from adump.model.dtypes import Array
from adump.model.dump import Dump, Operators, Use
from adump.model.errors import AdumpError, DamageError
from adump.model.flow import results_of
from adump.model.operator import Operator
from adump.model.poison import find as find_poison
from adump.model.records import Status, TensorType
from adump.model.tensor import Tensor
from adump.model.validation import integer
from adump.readers import open_dump
from adump.readers.payloads import with_tensors
from adump.runtime import config, guards, memory, nodes, rerun
from adump.runtime.choosing import (
    Implementation,
    Kernel,
    Keys,
    chosen_kernels,
    chosen_references,
    matching,
)
from adump.runtime.dataflow import DataFlow, Link, carried, context, run_of
from adump.runtime.isolation import Guarding
from adump.runtime.signatures import signature_of
from adump.runtime.timeouts import Watchdog
from adump.storage.copy import write_copy
from adump.storage.outputs import check_output

NO_KERNEL = "no kernel"


class Outcome(StrEnum):
    SAME = "same"
    CHANGED = "changed"
    FAILED = "failed"
    NOT_REPLAYED = "not replayed"


@dataclass(frozen=True, slots=True)
class Replayed:
    """What became of the operator that had `index` in the original dump."""

    index: int
    type: str
    name: str
    outcome: Outcome
    detail: str  # what it ran with, or why it did not run
    stale: bool = False  # it kept its recorded outputs, although its inputs changed
    notes: tuple[str, ...] = ()
    error: str = ""


def replay(
    dump: str | os.PathLike[str] | Dump,
    output: str | os.PathLike[str],
    *,
    ops: Keys = (),
    kernels: Mapping[str, Kernel | str] | None = None,
    use_reference: Keys = (),
    references: Mapping[str, Kernel | str] | None = None,
    timeout: int | None = None,
    overwrite: bool = False,
    poison: bool = False,
    guard: bool = False,
    repeat: int | None = None,
) -> list[Replayed]:
    """Run a dump's operators again, all or only `ops`, into a new dump.

    `kernels` and `references` go by operator type. `ops` and `use_reference` take indices, ranges,
    names, types or shell patterns of either. `timeout` replaces the recorded sync timeouts.
    `poison` fills the outputs that a kernel is given with a pattern, to show what it never writes.
    `guard` runs each kernel `repeat` times between guard bands, in a process of its own.
    """
    repeats = guards.REPEATS if guard else 0
    repeats = repeats if repeat is None else integer("repeat", repeat, 1)
    timeout = None if timeout is None else config.timeout("timeout", timeout)
    with contextlib.ExitStack() as stack:
        source = dump if isinstance(dump, Dump) else stack.enter_context(open_dump(dump))
        check_output(Path(output), overwrite, source.files())
        exact = chosen_references(source, use_reference, References(references))
        named = matching(source, ops)
        indices = sorted({*named, *exact}) if named else None
        swapped = chosen_kernels(source, kernels or {})
        guarding = stack.enter_context(Guarding(repeats, timeout)) if repeats else None
        replayer = _Replayer(source, indices, swapped, exact, timeout, poison, guarding)
        incomplete = source.incomplete
        view = Dump(
            path=source.path,
            format=source.format,
            ops=Operators(len(source.ops), replayer.replay),
            metadata={**source.metadata, "replay_of": source.path.name},
            problems=source.problems,
            incomplete=incomplete and f"so was the dump that it replays, since {incomplete}",
            stopped=source.stopped,
        )
        write_copy(view, Path(output), indices, overwrite=overwrite)
    return list(replayer.report.values())


class _Replayer:
    """`replay` must be called for the chosen operators in order."""

    def __init__(
        self,
        dump: Dump,
        indices: Iterable[int] | None,
        kernels: Mapping[str, Implementation],
        exact: Mapping[int, Reference],
        timeout: int | None,
        poison: bool,
        guarding: Guarding | None,
    ) -> None:
        self._guarding = guarding
        self.report: dict[int, Replayed] = {}
        self._dump = dump
        self._timeout = timeout
        self._poison = poison
        # When testing a user's kernel or reference, adump's kernel must not hide another fault.
        self._on_trial = indices is None and bool(kernels or exact)
        self._runs_with: dict[int, Implementation] = {}
        self._inside: dict[int, int] = {}  # the replayed operator that each of these ran in
        self._flow = DataFlow(dump, self._runs_with)
        self._new: dict[Use, tuple[Tensor, Array]] = {}  # a recorded result, and its new values
        self._unsettled: dict[int, str] = {}  # operators whose results are void, and why
        self._turned: dict[Any, int] = {}  # switches that now take another branch
        chosen = range(len(dump.ops)) if indices is None else set(indices)
        for op in dump.ops:
            if op.parent is not None and (
                op.parent in self._runs_with or op.parent in self._inside
            ):
                self._inside[op.index] = self._inside.get(op.parent, op.parent)
                continue
            if op.index in exact:
                self._runs_with[op.index] = Implementation(
                    "the reference", reference=exact[op.index]
                )
            elif op.index in chosen and op.type in kernels:
                self._runs_with[op.index] = kernels[op.type]
            elif op.index in chosen and (kernel := rerun.own_kernel(op)):
                self._runs_with[op.index] = Implementation("adump's kernel", kernel, own=True)
            self._flow.add(op, read=op.index in chosen)
        self._expiring: dict[int, list[Use]] = defaultdict(list)
        for written, reader in self._flow.last_reader.items():
            self._expiring[reader].append(written)

    def replay(self, index: int) -> Operator:
        op = self._dump.ops[index]
        if index in self._inside:
            return self._nested(op, self._inside[index])
        try:
            fed, notes = self._fed(op)
            return self._attempt(op, fed, notes)
        except (Unchecked, DamageError) as why:
            return self._kept(op, str(why))
        finally:
            for written in self._expiring.pop(index, ()):
                self._new.pop(written, None)

    def _nested(self, op: Operator, outer: int) -> Operator:
        if self.report[outer].outcome in (Outcome.SAME, Outcome.NOT_REPLAYED):
            return self._kept(op, f"it ran inside op {outer}")
        why = f"op {outer}, which it ran inside, has other results now"
        bare = with_tensors(op, [rerun.emptied(tensor, why) for tensor in op.tensors])
        return self._kept(replace(bare, status=Status.OK, exception=None), why)

    def _fed(self, op: Operator) -> tuple[Operator, list[str]]:
        """`op` with new results in the place of its recorded inputs."""
        for name in context(op, "after", list, []):
            switch = self._turned.get((run_of(op), name)) if isinstance(name, str) else None
            if switch is not None:
                self._unsettled[op.index] = f"op {switch} now takes another branch"
        links = self._flow.links.get(op.index, {})
        for source in self._sources(op):
            if source.op in self._unsettled:
                self._unsettled[op.index] = self._unsettled[source.op]
        if op.index in self._unsettled:
            raise Unchecked(self._unsettled[op.index])
        inputs, notes = list(op.inputs), []
        for slot, link in links.items():
            if changed := [source.op for source in link.sources if source in self._new]:
                if (array := self._carried(link, inputs[slot])) is None:
                    raise Unchecked(
                        f"op {changed[-1]}'s new result does not fit {inputs[slot].title}"
                    )
                inputs[slot] = rerun.holding(inputs[slot], array)
                if link.doubt:
                    title = inputs[slot].title
                    notes.append(f"{title} was taken from op {changed[0]}, but {link.doubt}")
        return replace(op, inputs=tuple(inputs)), notes

    def _carried(self, link: Link, read: Tensor) -> Array | None:
        """An input's new values. None if the new results do not fit it."""
        if not link.places:
            made, new = self._new[link.sources[0]]
            return carried(new, made, read)
        placed = [dict(results_of(self._dump.ops[use.op]))[use] for use in link.places]
        values = [self._new[use][1] if use in self._new else None for use in link.sources]
        return memory.overlaid(read, list(zip(placed, values, strict=True)))

    def _sources(self, op: Operator) -> list[Use]:
        return [use for link in self._flow.links.get(op.index, {}).values() for use in link.sources]

    def _attempt(self, op: Operator, fed: Operator, notes: list[str]) -> Operator:
        if not (way := self._runs_with.get(op.index)):
            raise Unchecked(NO_KERNEL)
        if op.damage:
            raise Unchecked(op.damage)
        lacking = [f"the dump has no data for {t.title}" for t in fed.inputs if not t.has_data]
        if lacking and way.kernel:  # a reference may not need that input
            raise Unchecked(lacking[0])
        start = time.time_ns()
        try:
            if way.reference:
                new = _succeeded(rerun.with_reference(fed, way.reference))
            elif self._guarding and way.kernel and not way.own:
                new = self._guarding.run(fed, way.kernel)
                notes = [*notes, *(note for note in new.notes if note == guards.VARIES)]
                if new.exception:
                    self._unsettled[op.index] = f"op {op.index} failed before it"
            else:
                assert way.kernel
                new = rerun.with_kernel(fed, way.kernel, self._watchdog(op), self._poison)
                new = _succeeded(new)
        except memory.Unbuildable as why:
            raise AdumpError(
                f"op {op.index} of {self._dump.path} cannot be replayed: {why}. Choose other "
                "operators with --op, or record the call on a smaller buffer"
            ) from why
        except (Unchecked, DamageError):
            raise
        except (Exception, SystemExit) as error:
            if lacking:
                raise Unchecked(lacking[0]) from error
            if way.own:  # the recorded kernel may well take what adump's does not
                raise Unchecked(f"adump's kernel refuses it: {error}") from error
            new = self._failed(fed, error)
        changed = _changed(op, new)
        same = new.status is op.status is Status.OK and not changed
        if way.own and self._on_trial and not same and not self._has_new_inputs(op):
            raise Unchecked("adump's kernel differs from its own")
        self._pass_on(op, changed)
        notes = [*notes, *_unwritten(new)]
        outcome = Outcome.FAILED if new.exception else Outcome.SAME if same else Outcome.CHANGED
        entry = Replayed(op.index, op.type, op.name, outcome, way.words)
        self.report[op.index] = replace(entry, notes=tuple(notes), error=str(new.exception or ""))
        notes = [f"replayed with {way.words}", *notes]
        site = signature_of(way.kernel).site if way.kernel else None
        return replace(
            new,
            call_site=site,
            device_infos=(),
            notes=tuple(notes),
            start_ns=start,
            end_ns=time.time_ns(),
        )

    def _failed(self, op: Operator, error: BaseException) -> Operator:
        self._unsettled[op.index] = f"op {op.index} failed before it"
        return replace(
            op,
            status=Status.FAILED,
            exception=exception_info(error, op.task),
            inputs=tuple(replace(tensor, after=None) for tensor in op.inputs),
            outputs=tuple(rerun.emptied(tensor, "the kernel failed") for tensor in op.outputs),
            workspaces=(),
        )

    def _pass_on(self, op: Operator, changed: Mapping[Use, tuple[Tensor, Tensor]]) -> None:
        for written, (made, result) in changed.items():
            if written in self._flow.last_reader:
                self._new[written] = made, result.numpy()
        if changed and op.type == nodes.SWITCH and run_of(op):
            self._turned[run_of(op), op.name] = op.index

    def _has_new_inputs(self, op: Operator) -> bool:
        return any(source in self._new for source in self._sources(op))

    def _kept(self, op: Operator, why: str) -> Operator:
        """The operator as recorded. With new inputs beside old outputs, a diff would blame it."""
        stale = op.index in self._unsettled or self._has_new_inputs(op)
        entry = Replayed(op.index, op.type, op.name, Outcome.NOT_REPLAYED, why, stale)
        self.report[op.index] = entry
        suffix = "; it keeps inputs that the replay has changed" if stale else ""
        return replace(op, notes=(*op.notes, f"not replayed: {why}{suffix}"))

    def _watchdog(self, op: Operator) -> Watchdog:
        if self._timeout is not None:
            return Watchdog(config.FOR_EVER, self._timeout)
        recorded = context(op, "exec_config", dict, {})
        limits = (recorded.get(f"{kind}_sync_timeout") for kind in ("stream", "event"))
        stream, event = (
            limit if type(limit) is int and 0 < limit <= config.INT32_MAX else config.FOR_EVER
            for limit in limits
        )
        return Watchdog(stream, event)


def _succeeded(op: Operator) -> Operator:
    return replace(op, status=Status.OK, exception=None)


def _unwritten(op: Operator) -> Iterator[str]:
    for tensor in (tensor for tensor in op.outputs if tensor.poisoned):
        if count := int(find_poison(tensor.numpy(), tensor.dtype_name).sum()):
            yield f"{count:,} of the {tensor.size:,} elements of {tensor.title} were never written"


def _changed(op: Operator, new: Operator) -> dict[Use, tuple[Tensor, Tensor]]:
    """The results that differ, each as recorded and as it is now."""
    if new.status is not Status.OK:
        return {}
    before, now = dict(results_of(op)), dict(results_of(new))
    changed = {}
    for written in before.keys() | now.keys():
        if written in before or written.type is TensorType.INPUT:
            # Where only one of the two wrote to an input, the other left it as it came.
            made = before.get(written) or op.inputs[written.slot]
            result = now.get(written) or new.inputs[written.slot]
            if not rerun.same_values(result, made):
                changed[written] = made, result
    return changed
