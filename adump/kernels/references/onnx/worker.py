"""onnx.reference in a child process, where the system limits its memory and time.

A node's attributes and small inputs can ask for any amount of either, and no list of checks would
keep up with ONNX's operators.
"""

import atexit
import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adump.kernels.expected import Unchecked, Violation
from adump.model.dtypes import Array

BASE_BYTES, BYTES_PER_ELEMENT = 2 << 30, 256
BASE_SECONDS, SECONDS_PER_ELEMENT = 10.0, 1e-4  # some operators are loops in Python


@dataclass(frozen=True, slots=True)
class NodeRequest:
    """One node, and its inputs: arrays, lists of arrays or None."""

    type: str
    domain: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[Any]
    outputs: Sequence[bool]
    elements: int  # in the operator's recorded tensors, which set the limits


_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # by our own pid, since a fork must not share


def evaluate(call: NodeRequest) -> list[Array]:
    """The tensors of the node's outputs, in order."""
    seconds = BASE_SECONDS + SECONDS_PER_ELEMENT * call.elements
    with _lock:
        child = _children.get(os.getpid()) or _start()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            pickle.dump((call, seconds), child.stdin, protocol=5)
            child.stdin.flush()
            answer: list[Array] | Exception = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if (status := _stop()) == -signal.SIGPROF:
                raise Unchecked(f"onnx.reference passed its limit of {seconds:.0f} s") from error
            raise Unchecked(f"onnx.reference's process ended with status {status}") from error
        except BaseException:  # its answer would be taken for the next node's
            _stop()
            raise
    if isinstance(answer, Exception):
        raise answer
    return answer


def _start() -> subprocess.Popen[bytes]:
    # Each BLAS thread reserves address space, which would count against the limit.
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    child = _children[os.getpid()] = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | environment,
    )
    return child


@atexit.register
def _stop() -> int | None:
    if (child := _children.pop(os.getpid(), None)) is None:
        return None
    with contextlib.suppress(OSError), child:  # closes the pipes, and waits
        child.kill()
    return child.wait()


def serve() -> None:
    """The child's main loop."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    import onnx.reference.ops  # noqa: F401  (before the clock starts)

    inherited = resource.getrlimit(resource.RLIMIT_AS)
    while requests.peek(1):
        call, seconds = pickle.load(requests)
        memory = BASE_BYTES + BYTES_PER_ELEMENT * call.elements
        if inherited[0] != resource.RLIM_INFINITY:
            memory = min(memory, inherited[0])
        resource.setrlimit(resource.RLIMIT_AS, (memory, inherited[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # unhandled, so that it ends C code too
        answer: list[Array] | Exception
        try:
            answer = _run(call)
        except MemoryError:
            answer = Unchecked(f"onnx.reference passed its limit of {memory / 2**30:.1f} GiB")
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            answer = Unchecked(f"onnx.reference cannot run it: {type(error).__name__}: {cause}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, inherited)
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del call, answer


def _run(call: NodeRequest) -> list[Array] | Exception:
    import onnx
    from onnx import helper, numpy_helper
    from onnx.reference import ReferenceEvaluator

    if not onnx.defs.has(call.type, call.opset, call.domain):
        return Unchecked(f"onnx {onnx.__version__} has no such operator in opset {call.opset}")
    schema = onnx.defs.get_schema(call.type, call.opset, call.domain)
    inputs = ["" if value is None else f"in{at}" for at, value in enumerate(call.inputs)]
    outputs = [f"out{at}" if wanted else "" for at, wanted in enumerate(call.outputs)]
    node = helper.make_node(call.type, inputs, outputs, domain=call.domain)
    for name, value in call.attributes.items():
        if name not in schema.attributes:
            return Unchecked(f"ONNX's {call.type} has no attribute {name!r}")
        kind: Any = schema.attributes[name].type
        kind = int(kind)
        if kind in (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS):
            return Unchecked("it runs a subgraph")
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    feed = {name: value for name, value in zip(inputs, call.inputs, strict=True) if name}
    graph = helper.make_graph(
        [node],
        "node",
        [  # an operator that ONNX defines as a function is built from its inputs' types
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, np.ndarray)
            else onnx.ValueInfoProto(name=name)
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs if name],
    )
    results = ReferenceEvaluator(graph, opsets={call.domain: call.opset}).run(None, feed)
    arrays = [
        np.asarray(item)
        for result in results
        for item in (result if isinstance(result, list) else [result])
        if item is not None
    ]
    if not arrays or any(array.dtype.kind in "OUS" for array in arrays):
        return Unchecked("its output is not numeric")
    # What outgrows the whole record cannot match it, and need not be sent back.
    if sum(array.size for array in arrays) > 4 * call.elements + (1 << 20):
        shapes = ", ".join(str(list(array.shape)) for array in arrays[:4])
        return Violation(f"its inputs call for an output of {shapes}, far larger than it made")
    return arrays
