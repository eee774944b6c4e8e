import numpy as np
import pytest
import torch

import adump
from adump.model import history
from adump.model.dump import Use
from adump.model.flow import Producers, Trace, flow_of
from adump.model.memory import Footprint
from adump.model.records import Place, TensorType
from tests.support.torch_models import captured, language, only, train_step


def random_view(rng, array):
    """A view with gaps, negative strides, another axis order and another element size."""
    array = array.view(rng.choice(["u1", "u2", "u4"]))
    key = []
    for length in array.shape:
        start = rng.integers(length)
        key.append(slice(start, rng.integers(start, length) + 1, rng.integers(1, 3)))
    part = array[tuple(key)] if rng.random() < 0.8 else array
    return part[:: rng.choice([1, -1])].transpose(rng.permutation(2))


@pytest.mark.parametrize("most_cells", [history._MOST_CELLS, 0])
def test_a_read_sees_the_writes_that_numpy_leaves_in_its_bytes(most_cells, monkeypatch):
    monkeypatch.setattr(history, "_MOST_CELLS", most_cells)
    rng = np.random.default_rng(0)
    for _ in range(30):
        memory, producers, reads = np.zeros((5, 16), np.uint8), Producers(), []

        def trace(view, version, written, base=memory.ctypes.data):
            offset = view.ctypes.data - base
            footprint = Footprint(offset, view.shape, view.strides, view.itemsize)
            return Trace("", Place(0, offset, version, written), footprint)

        for op in range(1, 12):
            view = random_view(rng, memory)
            view[...] = int.from_bytes(bytes([op] * view.itemsize))  # every byte names its writer
            producers.add(Use(op, TensorType.OUTPUT, 0), trace(view, op, True))
            view = random_view(rng, memory)
            reads.append((trace(view, op, False), set(view.tobytes())))
        for at in [*range(len(reads)), *rng.permutation(len(reads))]:
            found, due = producers.sources(reads[at][0], 99), reads[at][1]
            writers = [use.op for use in found.writers]
            if most_cells:
                assert (writers, found.whole) == (sorted(due - {0})[::-1], 0 not in due)
                assert found.exact
            else:  # a buffer too large to map: none is missed
                assert due - {0} <= set(writers)
                assert not (found.whole and 0 in due)


def ops_of(uses):
    return [use.op for use in uses]


def test_twins_views_and_writes_in_place():
    def run():
        first, twin = torch.ones(4, 6), torch.ones(4, 6)
        column = first[:, 1]
        first[2].fill_(5)
        column.sum()
        twin.exp()
        first.zero_().cos()

    with captured(run) as dump:
        fill, total, exp = (
            only(dump, f"aten.{t}") for t in ("fill_.Scalar", "sum.default", "exp.default")
        )
        (read,) = flow_of(dump, total).sources
        assert (ops_of(read.writers), read.whole, read.exact) == ([fill.index, 0], True, True)
        assert ops_of(flow_of(dump, exp).producers) == [1]
        assert ops_of(flow_of(dump, dump.ops[1]).consumers[0]) == [exp.index]
        readers = ops_of(flow_of(dump, dump.ops[0]).consumers[0])
        assert total.index in readers
        assert not {exp.index, len(dump.ops) - 1} & set(readers)


def test_one_operators_flow_agrees_with_that_of_the_whole_run():
    model, ids, labels = language()
    model.blocks = model.blocks[:1]
    with captured(lambda: train_step(model, ids, labels, foreach=True)) as dump:
        producers, readers = Producers(), {}
        for op in dump.ops:
            due = [producers.sources(Trace.of(tensor), op.index) for tensor in op.inputs]
            producers.add_operator(op)
            for use in (use for found in due for use in found.writers):
                readers.setdefault(use, set()).add(op.index)
            if op.index % 5 == 0:
                assert [s[:3] for s in flow_of(dump, op).sources] == [s[:3] for s in due]
        assert len(readers) > 100
        for use in list(readers)[::5]:
            found = flow_of(dump, dump.ops[use.op]).consumers[use.slot]
            assert set(ops_of(found)) == readers[use]


def test_show_says_how_sure_it_is(cli):
    double = adump.record("Double", name="double")(lambda x: 2 * x)
    with adump.capture("run.h5"):
        made = double(np.arange(8.0))
        double(made[1::2])
        double(made.copy())
        made[0] = 9
        double(made)
    told = [" ".join(cli("show", "run.h5", op).out.split()) for op in range(4)]
    assert "from source data" in told[0]
    assert "read by op 1 double (input 0) memory" in told[0]
    assert "from op 0 double (output 0) memory" in told[1]
    assert "may be a copy of op 0" in told[2]
    assert "code that was not recorded wrote it" in told[3]


def test_a_difference_is_followed_through_a_slice_taken_between_kernels():
    for path, factor in (("actual.h5", 3), ("expected.h5", 2)):
        with adump.capture(path):
            made = adump.record("Scale")(lambda x, factor=factor: factor * x)(np.arange(8.0))
            adump.record("Square")(np.square)(made[1::2])
    assert adump.diff("actual.h5", "expected.h5").ops[1].origin == 0


def test_a_nan_is_traced_through_a_piece_of_a_buffer_and_not_through_its_twin(cli):
    def run():
        torch.full((3,), -1.0).sqrt().nan_to_num()  # harmless, with the bytes of the next
        cache = torch.zeros(2, 3)
        torch.sqrt(torch.full((3,), -2.0), out=cache[1])
        cache.sum()

    with captured(run) as dump:
        culprit = only(dump, "aten.sqrt.out").index
    assert f"FIRST NaN  op {culprit} " in cli("ls", "run.h5", "--nonfinite").out
