import gc
import weakref

import numpy as np
import pytest
import torch

import adump
from tests.support.torch_models import captured, only

double = adump.record("Double")(lambda x: 2 * x)


@adump.record("Copy")
def copy(x, out):
    out[...] = x


def writers(dump, tensor):
    """The operators that made the version of the buffer that `tensor` is in."""
    wanted = tensor.place.buffer, tensor.place.version
    return [
        op.index
        for op in dump.ops
        for result in (*op.outputs, *op.changed_inputs)
        if result.place.written and (result.place.buffer, result.place.version) == wanted
    ]


@pytest.mark.parametrize("options", [{}, {"mode": "statistics"}, {"last": 20}])
def test_the_last_writer_is_known_through_views_and_in_place_writes(options):
    with adump.capture("run.h5", torch=True, **options) as recorder:
        first, twin = torch.ones(4, 6), torch.ones(4, 6)
        first.t()[2].sum()
        first[1].mul_(1)
        first + twin
        recorder.flush()
    with adump.open("run.h5") as dump:
        column = only(dump, "aten.sum.default").inputs[0]
        assert (column.place.offset, column.memory_strides) == (8, (24,))
        assert writers(dump, column) == [0]
        scaled = only(dump, "aten.mul_.Tensor")
        assert scaled.outputs[0].place.offset == 24
        assert [writers(dump, tensor) for tensor in dump.ops[-1].inputs] == [[scaled.index], [1]]


def test_an_excluded_operator_still_counts_as_a_write():
    with captured(lambda: torch.ones(3).mul_(1).sum(), types=["*ones*", "*sum*"]) as dump:
        assert dump.ops[1].inputs[0].place.buffer == dump.ops[0].outputs[0].place.buffer
        assert writers(dump, dump.ops[1].inputs[0]) == []


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_kernels_are_followed_and_a_write_between_them_has_no_writer(wrap):
    x = wrap(np.arange(8.0))
    with adump.capture("run.h5"):
        first, _ = double(x), double(x)
        double(first[2::2])
        first[0] = 9
        double(first[2::2])
    with adump.open("run.h5") as dump:
        assert [writers(dump, op.inputs[0]) for op in dump.ops] == [[], [], [0], []]
        assert dump.ops[2].inputs[0].place.offset == 16


def test_a_kernel_writes_the_input_that_it_changes_and_not_the_one_that_it_views():
    x = np.zeros(4)
    with adump.capture("run.h5"):
        adump.record("Bump")(lambda x: x.__iadd__(1))(x)
        double(adump.record("Tail")(lambda x: x[1:])(x))
    with adump.open("run.h5") as dump:
        assert writers(dump, dump.ops[2].inputs[0]) == [0]


@pytest.mark.parametrize(
    "views",
    [
        lambda a: (a[:6], a[2:]),
        lambda a: (torch.from_numpy(a)[:6], torch.from_numpy(a[2:])),
        lambda a: (np.frombuffer(a.data, count=6), np.frombuffer(a.data, offset=16)),
        lambda a: (np.lib.stride_tricks.as_strided(a, (6,), (8,)), a[2:]),
    ],
)
def test_arguments_that_share_memory_have_one_buffer(views):
    x, out = views(np.arange(8.0))
    with adump.capture("run.h5"):
        adump.record("K")(lambda x, out: None)(x, out)
    with adump.open("run.h5") as dump:
        given, result = (tensor.place for tensor in dump.ops[0].tensors)
    assert (given.buffer, given.offset + 16) == (result.buffer, result.offset)


def test_a_kernel_on_numpy_views_writes_a_torch_tensor():
    def run():
        x, out = torch.ones(4), torch.empty(4)
        copy(x.numpy(), out.numpy())
        out.sum()

    with captured(run) as dump:
        kernel = only(dump, "Copy")
        assert writers(dump, kernel.inputs[0]) == [0]
        assert writers(dump, dump.ops[-1].inputs[0]) == [kernel.index]


def test_an_input_with_gaps_is_stored_with_them():
    base = np.arange(12, dtype=np.uint8).reshape(3, 4)
    with adump.capture("run.h5"):
        double(base[:, 1:3])
        double(base.T)
    with adump.open("run.h5") as dump:
        assert dump.ops[0].inputs[0].surroundings.numpy().tolist() == list(range(1, 11))
        assert dump.ops[1].inputs[0].surroundings is None


def test_no_buffer_is_kept_alive_and_no_number_is_used_twice():
    with adump.capture("run.h5", torch=True):
        storage = weakref.ref(torch.ones(3).untyped_storage())
        array = weakref.ref(double(np.ones(3)))
        gc.collect(0)
        assert (storage(), array()) == (None, None)
        torch.ones(3)
    with adump.open("run.h5") as dump:
        assert len({op.outputs[0].place.buffer for op in dump.ops}) == 3


def test_a_write_through_numpy_leaves_no_recorded_writer():
    def run():
        x = torch.ones(4)
        x.numpy()[2] = 5
        x[2:].sum()

    with captured(run) as dump:
        assert writers(dump, dump.ops[-1].inputs[0]) == []
