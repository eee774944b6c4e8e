"""A graph executor that runs kernels on the host with CANN's semantics, and records them."""

from adump.runtime.batching import CountBatch, TimeBatch
from adump.runtime.config import ExecConfig
from adump.runtime.executor import Executor
from adump.runtime.graph import Graph
from adump.runtime.messages import EOS, SEG, Message
from adump.runtime.nodes import Extra
from adump.runtime.replaying import replay
from adump.runtime.results import NodeError, Result
from adump.runtime.subscribers import Call, Subscriber

__all__ = [
    "EOS",
    "SEG",
    "Call",
    "CountBatch",
    "ExecConfig",
    "Executor",
    "Extra",
    "Graph",
    "Message",
    "NodeError",
    "Result",
    "Subscriber",
    "TimeBatch",
    "replay",
]
