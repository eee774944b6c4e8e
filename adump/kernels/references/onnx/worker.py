"""A node's reference in a child process, where the system limits its memory and time.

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

from adump.kernels.expected import Unchecked, Violation
from adump.kernels.references.onnx.definitions.table import DEFINITIONS, Output, values_of
from adump.kernels.references.onnx.evaluator import by_onnx_reference
from adump.kernels.references.onnx.node import NodeRequest

BASE_BYTES, BYTES_PER_ELEMENT = 2 << 30, 256
BASE_SECONDS, SECONDS_PER_ELEMENT = 10.0, 1e-4  # some operators are loops in Python


_lock = threading.Lock()
_children: dict[int, subprocess.Popen[bytes]] = {}  # by our own pid, since a fork must not share


def evaluate(call: NodeRequest) -> list[Output]:
    """The tensors of the node's outputs, in order."""
    seconds = BASE_SECONDS + SECONDS_PER_ELEMENT * call.elements
    with _lock:
        child = _children.get(os.getpid()) or _start()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            pickle.dump((call, seconds), child.stdin, protocol=5)
            child.stdin.flush()
            answer: list[Output] | Exception = pickle.load(child.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            if (status := _stop()) == -signal.SIGPROF:
                raise Unchecked(f"its reference passed its limit of {seconds:.0f} s") from error
            raise Unchecked(f"its reference's process ended with status {status}") from error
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
        answer: list[Output] | Exception
        try:
            answer = _run(call)
        except MemoryError:
            answer = Unchecked(f"its reference passed its limit of {memory / 2**30:.1f} GiB")
        except Unchecked as refusal:
            answer = refusal
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            answer = Unchecked(f"its reference cannot run it: {type(error).__name__}: {cause}")
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, inherited)
        pickle.dump(answer, answers, protocol=5)
        answers.flush()
        del call, answer


def _run(call: NodeRequest) -> list[Output] | Exception:
    if definition := DEFINITIONS.get((call.domain, call.type)):
        outputs = definition(call.inputs, call.attributes, call.outputs)
    else:
        outputs = [*by_onnx_reference(call)]
    arrays = [*map(values_of, outputs)]
    # What outgrows the whole record cannot match it, and need not be sent back.
    if sum(array.size for array in arrays) > 4 * call.elements + (1 << 20):
        shapes = ", ".join(str(list(array.shape)) for array in arrays[:4])
        return Violation(f"its inputs call for an output of {shapes}, far larger than it made")
    return outputs
