"""The subscriber that turns nodes into a dump's operators."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from adump.builders import active, capturing
from adump.builders.recorder import Recorder
from adump.model.errors import AdumpError, return_code
from adump.model.info import OperatorDetails, TensorDetails, TensorInfo, call_info
from adump.model.records import NO_ID, Task, TensorType
from adump.runtime.batchers import Batcher, Delivery
from adump.runtime.batching import Batching, stored_fields
from adump.runtime.config import ExecConfig
from adump.runtime.messages import INT64_MAX
from adump.runtime.nodes import WATCHER, Node, merge
from adump.runtime.operands import Operands, Produced
from adump.runtime.plan import Plan
from adump.runtime.signatures import Signature, signature_of
from adump.runtime.subscribers import Call, Subscriber

_DEFAULT_CONFIG = ExecConfig().to_dict()


@dataclass
class _Ledger:
    """Counters shared by one capture's runs, so that their ids are unique and reproducible."""

    runs: Iterator[int] = field(default_factory=itertools.count)
    tasks: dict[tuple[int, int], Iterator[int]] = field(
        default_factory=lambda: defaultdict(itertools.count)
    )
    config: dict[str, Any] | None = None


_ledgers: WeakKeyDictionary[Recorder, _Ledger] = WeakKeyDictionary()


@dataclass(eq=False)
class Dumper(Subscriber):
    """Records one run."""

    _recorder: Recorder
    _plan: Plan
    _config: dict[str, Any]
    _device_id: int
    _deliveries: Mapping[str, Delivery]
    _origins: dict[str, list[Produced]] = field(default_factory=dict)
    _signatures: dict[int, Signature] = field(default_factory=dict)

    def model_start(self, graph: str) -> None:
        self._ledger = _ledgers.setdefault(self._recorder, _Ledger())
        self._run = next(self._ledger.runs)
        self._options = {k: v for k, v in self._config.items() if v != _DEFAULT_CONFIG[k]}
        if self._ledger.config != self._config:
            self._ledger.config = self._config
            self._recorder.annotate({"exec_config": self._config})

    def node_start(self, call: Call) -> None:
        node = call.node
        if id(node.kernel) not in self._signatures:
            self._signatures[id(node.kernel)] = signature_of(node.kernel)
        signature = self._signatures[id(node.kernel)]
        op_type = signature.type if node.type is None else node.type
        operands = self._operands = self._collect(call, op_type, signature)
        task_id = next(self._ledger.tasks[self._device_id, node.stream]) % NO_ID
        self._task = Task(self._device_id, task_id, node.stream)
        details = OperatorDetails(
            signature.precision,
            call_site=signature.site,
            context=self._context(node),
            notes=call.notes,
        )
        info = call_info(op_type, node.name, operands.tensors, operands.arguments, details)
        self._launch = self._recorder.op(info.but(task=self._task)).__enter__()
        self._covering = active.COVERED.set(op_type)

    def node_end(self, call: Call) -> None:
        active.COVERED.reset(self._covering)
        made = [
            self._operands.add_output(call.name, value, offset)
            for offset, value in enumerate(call.outputs, len(call.inputs))
        ]
        self._origins[call.name] = list(itertools.chain(*made))
        self._origins.update(zip(call.node.output_names, made, strict=True))
        self._launch.tensors = tuple(self._operands.tensors)
        if call.error is not None:
            task, code = self._task, return_code(call.error)
            self._recorder.report_exception(
                task.device_id, task.task_id, task.stream_id, code, error=call.error
            )
        self._launch.__exit__(None, None, None)

    def _collect(self, call: Call, op_type: str, signature: Signature) -> Operands:
        node, inputs = call.node, self._plan.inputs
        operands = Operands(op_type, signature.roles, node.kernel is merge or node.batched)
        for offset, (source, value) in enumerate(zip(call.sources, call.inputs, strict=True)):
            name = signature.name_of(offset)
            if source in inputs:
                batch = self._deliveries[source].batch if source in self._deliveries else None
                operands.add_given(name, value, offset, batch, stored_fields(inputs[source]))
            else:
                operands.add_made(name, value, offset, self._origins[source])
        for name, value in {**signature.keywords, **node.attrs}.items():
            operands.add_constant(name, value)
        if call.workspace is not None:
            operands.add_constant("workspace", call.workspace, len(call.inputs) + node.outputs)
        operands.label_declared()
        return operands

    def _context(self, node: Node) -> dict[str, Any]:
        plan = self._plan
        watcher = plan.watchers[plan.numbers[node.name]] if WATCHER in node.requests else []
        some = {
            "edges": self._operands.edges,
            "scalars": self._operands.scalars,
            "after": [*node.after, *plan.switches.get(node.name, ())],
            "requests": list(node.requests),
            WATCHER: [plan.nodes[number].name for number in watcher],
            "exec_config": self._options,
        }
        priority = INT64_MAX if node.priority is None else node.priority
        always = {"graph": plan.name, "run": self._run, "priority": priority}
        if node.branches or node.kernel is merge:  # there is nothing in these for a diff to check
            always["computes"] = False
        return always | {key: value for key, value in some.items() if value}


def record_batching_error(
    graph: str,
    name: str,
    inputs: Mapping[str, Batching | None],
    batchers: Mapping[str, Batcher],
    error: AdumpError,
) -> None:
    """Record input `name` as a failed operator, whose inputs are all the messages still held."""
    if not (recorder := capturing.current_recorder()):
        return
    tensors = []
    for owner, batcher in batchers.items():
        stored = stored_fields(inputs[owner])
        for waiting in batcher.ready:
            details = TensorDetails(batch=waiting.batch, attrs=stored)
            label = f"{owner} batch from message {waiting.messages[0]}"
            tensors.append(TensorInfo(waiting.data, TensorType.INPUT, label, details=details))
        for message in batcher.held:
            stamps = {"start": message.start, "end": message.end, "flags": int(message.flags)}
            details = TensorDetails(attrs={"message": message.id, **stamps, **stored})
            label = f"{owner} message {message.id}"
            tensors.append(TensorInfo(message.data, TensorType.INPUT, label, details=details))
    kind = type(inputs[name]).__name__ if inputs[name] else "Input"
    about = OperatorDetails(context={"graph": graph})
    launch = recorder.op(call_info(kind, name, tensors, {}, about))
    launch.__enter__().__exit__(type(error), error, None)
