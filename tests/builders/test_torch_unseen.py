"""Other threads, writes behind PyTorch's back, and what a device forbids."""

import _thread
import ctypes
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _get_current_dispatch_mode

import adump
from adump.model import torch_adapter
from tests.support.torch_models import captured, language, only, train_step


def unrecorded(path="run.h5"):
    with adump.open(path) as dump:
        return " ".join(dump.metadata.get("unrecorded", ()))


def test_threads_that_train_at_once_have_their_own_calls():
    jobs = [language() for _ in range(2)]

    def run():
        threads = [threading.Thread(target=train_step, args=job) for job in jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    with captured(run) as dump:
        gelus = [op for op in dump.ops if op.type == "aten.gelu_backward.default"]
        assert sorted(op.module for op in gelus) == ["blocks.0.act"] * 2 + ["blocks.1.act"] * 2
        assert len({op.thread for op in gelus}) == 2
        assert all(dump.modules_around(op)[-1].path == op.module for op in gelus)
    assert not unrecorded()


def test_a_pool_that_is_older_than_the_capture_and_outlives_it():
    x = torch.ones(3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.cos).result()
        with captured(lambda: pool.submit(x.sin).result()) as dump:
            assert [op.name for op in dump.ops] == ["sin"]
        assert pool.submit(_get_current_dispatch_mode).result() is None
    assert not unrecorded()


def test_an_older_thread_has_its_modules_recorded_and_the_rest_is_noted(cli):
    x, go = torch.ones(3), threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(), nn.Tanh()(x).sin()), name="server")
    thread.start()
    with captured(lambda: (go.set(), thread.join())) as dump:
        assert [op.name for op in dump.ops] == ["Tanh/tanh"]
    assert "thread 'server'" in unrecorded()
    assert cli("diff", "run.h5", "--strict").code == 1


def test_a_thread_of_the_low_level_module_is_recorded():
    x, done = torch.ones(3), threading.Event()

    def run():
        _thread.start_new_thread(lambda y: (y.sin(), done.set()), (x,))
        done.wait()

    with captured(run) as dump:
        assert [op.name for op in dump.ops] == ["sin"]
    assert not unrecorded()


@pytest.mark.parametrize("calls_module", [True, False])
def test_a_thread_that_c_code_starts_is_noted(calls_module):
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    began, closed = threading.Event(), threading.Event()

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_):
        (nn.Tanh() if calls_module else torch.tanh)(torch.ones(3))
        began.set()
        if not calls_module:
            closed.wait()

    with adump.capture("run.h5", torch=True):
        torch.ones(1)
        libc.pthread_create(ctypes.byref(thread), None, callback, None)
        began.wait()
        if calls_module:
            libc.pthread_join(thread, None)
    closed.set()
    if not calls_module:
        libc.pthread_join(thread, None)
    assert "thread that `threading` did not start" in unrecorded()


def foreign_kernel(out):
    """Writes as a C or Triton kernel does, through the address."""
    ctypes.memset(out.data_ptr(), 0x3F, out.nbytes)
    return out


def changed_under_a_view(base, view, between=lambda base: None):
    part = view(base)
    between(base)
    foreign_kernel(base)
    return part + 1


def row(tensor):
    return tensor[0]


@pytest.mark.parametrize(
    ("run", "noted"),
    [
        (lambda: foreign_kernel(torch.empty(8)) + 1, "filled a buffer from `empty` before add"),
        (lambda: foreign_kernel(torch.empty(8)).view(2, 4).sum(), "from `empty` before sum"),
        (lambda: foreign_kernel(torch.empty(8)).mul_(2), "from `empty` before mul_"),
        (lambda: [torch.ones(1), foreign_kernel(torch.empty(99).fill_(1)).sum()], "in place"),
        (lambda: foreign_kernel(torch.zeros(8)) + 1, "changed a tensor in place before add"),
        (lambda: changed_under_a_view(torch.zeros(2, 4), row), "in place before add"),
        (lambda: changed_under_a_view(torch.zeros(600, 600), row), "in place before add"),
        (lambda: changed_under_a_view(torch.zeros(2, 4), lambda b: b[:, 1]), "in place before add"),
        (lambda: changed_under_a_view(torch.ones(2, 4), row, torch.neg_), "in place before add"),
    ],
)
def test_what_unseen_code_wrote_is_noted_and_fails_a_strict_diff(run, noted, cli):
    captured(run).close()
    assert noted in unrecorded()
    assert cli("diff", "run.h5").code == 0
    strict = cli("diff", "run.h5", "--strict")
    assert (strict.code, "unrecorded" in strict.out) == (1, True)


def fill_differently(out):
    memory = (ctypes.c_ubyte * out.nbytes).from_address(out.data_ptr())
    memory[0] ^= 0xFF
    return out


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_unseen_kernel_is_noted_if_no_operator_reads_its_result(goes_on):
    with adump.capture("run.h5", torch=True):
        result = fill_differently(torch.empty(8))
        memory = weakref.ref(result.untyped_storage())
        result.tolist()
        del result
        if goes_on:
            torch.ones(1)
            assert memory() is None
    assert ("from `empty`" in unrecorded(), memory()) == (True, None)


def test_an_unseen_kernel_is_noted_if_it_is_the_last_thing_to_run():
    with adump.capture("run.h5", torch=True):
        result = fill_differently(torch.empty(8))
    assert "from `empty`" in unrecorded()
    del result


def filled_in_parts():
    buffer = torch.empty(2, 3)
    buffer[0] = 1
    first = buffer[0].sum()
    torch.mul(buffer[0], 2, out=buffer[1])
    return first + buffer.sum()


def with_scratch():
    return torch.ones(len(fill_differently(torch.empty(8))))


def views_of_one_buffer():
    z = torch.arange(8) * 1j
    part, windows = z[:4], z.unfold(0, 3, 1)
    for _ in range(2):
        [view + 1 for view in (part, part.conj(), windows, windows.T, z[::2])]
        part.add_(1)


@pytest.mark.parametrize(
    "run",
    [
        filled_in_parts,
        views_of_one_buffer,
        adump.record("K")(with_scratch),
        lambda: [torch.empty(8).shape, torch.ones(1)],
        lambda: adump.record("K")(foreign_kernel)(torch.empty(8)) + 1,
        lambda: torch.empty(2, 2).addmm_(torch.ones(2, 2), torch.ones(2, 2), beta=0).sum(),
        lambda: nn.init.trunc_normal_(torch.empty(4, 4)).sum(),
        lambda: nn.functional.dropout(torch.ones(8)),
        lambda: nn.BatchNorm1d(2)(nn.LSTM(2, 2)(torch.ones(3, 2))[0]).sum().backward(),
        lambda: torch.empty(8).scatter_(0, torch.arange(8), torch.ones(8)).sum(),
    ],
)
def test_a_buffer_that_recorded_code_fills_is_not_noted(run):
    captured(run).close()
    assert not unrecorded()


def test_fake_tensors_pass_unrecorded():
    def run():
        with FakeTensorMode():
            fake = nn.Linear(2, 2)(torch.ones(3, 2))
        assert (fake + 1).shape == (3, 2)
        torch.zeros(1)

    with captured(run) as dump:
        assert ([op.name for op in dump.ops], len(dump.modules)) == (["zeros"], 0)


class MockDevice:
    """Takes the place of `torch.cuda` for the CPU's tensors."""

    capturing = False
    waits = 0

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, device):
        return SimpleNamespace(synchronize=self._wait)

    def _wait(self):
        assert not self.capturing
        self.waits += 1

    def synchronize(self, device):
        raise AssertionError("this would also wait for collectives")


@pytest.fixture
def device(monkeypatch):
    mock = MockDevice()
    monkeypatch.setattr(torch_adapter, "_backend", lambda device: mock)
    monkeypatch.setattr(torch_adapter, "is_accelerator", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    return mock


def test_capture_waits_for_the_current_stream_only(device):
    x = torch.ones(2)
    with captured(lambda: x + x) as dump:
        assert only(dump, "aten.add.Tensor").outputs[0].numpy().tolist() == [2, 2]
    assert device.waits


@pytest.mark.parametrize("setting", [True, "modules"])
@pytest.mark.parametrize("options", [{}, {"last": 50}, {"mode": "statistics"}])
def test_nothing_is_read_while_a_device_graph_is_captured(device, monkeypatch, setting, options):
    job, read = language(), []
    monkeypatch.setattr(torch_adapter, "_Memory", read.append)
    device.capturing = True
    with adump.capture("run.h5", torch=setting, **options) as recorder:
        train_step(*job)
        recorder.flush()
    assert (read, device.waits) == ([], 0)
    assert "device graph" in unrecorded()
    with adump.open("run.h5") as dump:
        assert {op.status for op in dump.ops} == {"ok"}
        assert not any(tensor.digest for op in dump.ops for tensor in op.inputs)


def test_collecting_thread_locals_does_not_hang_a_capture():
    program = """
import gc, threading, adump, torch

def litter(phase, info):
    if phase == "stop":
        cycle = [threading.local()]
        cycle.append(cycle)

with adump.capture("first.h5", torch=True):
    torch.ones(2)
gc.callbacks.append(litter)
gc.set_threshold(1, 1000, 1000)
with adump.capture("run.h5", torch=True):
    torch.ones(2)
gc.set_threshold(700)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert len(adump.open("run.h5").ops) == 1
