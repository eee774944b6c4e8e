import itertools
import queue

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import adump
from adump import AdumpError, AdumpWarning
from adump.runtime import EOS, SEG, CountBatch, Executor, Graph, Message, TimeBatch
from tests.support.graphs import batches, plus, single

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        (CountBatch(3, slide_stride=1), [[1, 2, 3], [2, 3, 4], [3, 4, 5]]),
        (CountBatch(3), [[1, 2, 3], [4, 5]]),
        (CountBatch(3, slide_stride=3), [[1, 2, 3], [4, 5]]),
        (CountBatch(4, slide_stride=2), [[1, 2, 3, 4], [3, 4, 5]]),
        (CountBatch(3, padding=True), [[1, 2, 3], [4, 5, 0]]),
        (CountBatch(3, drop_remainder=True, padding=True), [[1, 2, 3]]),
        (None, [1, 2, 3, 4, 5]),
    ],
)
def test_count_batches_of_one_to_five(batch, expected):
    assert batches(batch, range(1, 6)) == expected


def test_eos_cuts_a_count_batch_and_seg_does_not():
    messages = [Message(1, flags=SEG), Message(2, flags=EOS), 3, Message(flags=EOS), 4]
    assert batches(CountBatch(3), messages) == [[1, 2], [3], [4]]


@quick
@given(st.integers(0, 25), st.integers(1, 6), st.integers(0, 6), st.booleans(), st.booleans())
def test_count_batches_are_the_sliding_windows(count, size, stride, padding, drop):
    stride, items = min(stride, size), list(range(1, count + 1))
    expected, seen = [], set()
    for start in range(0, count, stride or size):
        window = items[start : start + size]
        if len(window) == size or not (drop or seen.issuperset(window)):
            expected.append(window + [0] * (size - len(window)) * padding)
            seen.update(window)
    batch = CountBatch(size, stride, padding=padding, drop_remainder=drop)
    assert batches(batch, items) == expected
    assert drop or seen == set(items)


def timed(batch, arrivals):
    """Each batch's messages and when it came out, for (milliseconds, item) arrivals."""
    now = [0]

    def source():
        for now[0], item in arrivals:
            yield item

    results = Executor(single(batch=batch)).stream(source(), clock=lambda: now[0] / 1000)
    return [(now[0], result["x"].tolist()) for result in results]


def test_the_timer_starts_at_a_batchs_first_message():
    arrivals = [(0, None), (100, 1), (250, 2), (299, None), (300, None), (900, None), (950, 3)]
    arrivals += [(1200, 4), (1201, 5), (1202, 6), (9000, None)]
    assert timed(CountBatch(3, timeout=200, padding=True), arrivals) == [
        (300, [1, 2, 0]),
        (1200, [3, 0, 0]),
        (1202, [4, 5, 6]),
    ]


def test_a_timeout_of_zero_waits_for_ever():
    assert timed(CountBatch(2), [(0, 1), (10**9, None), (10**10, 2)]) == [(10**10, [1, 2])]


@quick
@given(st.lists(st.integers(0, 15), max_size=25), st.integers(1, 5), st.integers(0, 5))
def test_a_timer_loses_no_message_and_only_a_stride_repeats_one(gaps, size, stride):
    stride = min(stride, size)
    arrivals = list(zip(itertools.accumulate(gaps), itertools.count()))
    found = [batch for _, batch in timed(CountBatch(size, stride, timeout=10), arrivals)]
    flat = list(itertools.chain(*found))
    assert list(dict.fromkeys(flat)) == list(range(len(gaps)))
    assert all(flat.count(item) <= -(-size // (stride or size)) for item in flat)
    assert all(len(batch) <= size for batch in found)
    assert all(one[-1] < other[-1] for one, other in itertools.pairwise(found))


def test_the_timer_fires_while_a_queue_is_silent():
    source = queue.Queue()
    results = Executor(single(batch=CountBatch(3, timeout=10))).stream(source)
    source.put(1)
    assert next(results)["x"].tolist() == [1]
    source.put(Message(2, flags=EOS))
    assert [result["x"].tolist() for result in results] == [[2]]


def test_a_held_message_is_safe_from_its_producer():
    def reusing(buffer):
        for buffer[0] in range(3):
            yield buffer

    assert batches(CountBatch(3), reusing(np.zeros(1))) == [[[0], [1], [2]]]


def spans(*stamps):
    return [Message([n], *stamp) for n, stamp in enumerate(stamps)]


@pytest.mark.parametrize(
    ("batch", "stamps", "expected"),
    [
        (TimeBatch(5), [(0, 2), (2, 5), (5, 6)], [[[0], [1]], [[2]]]),
        (TimeBatch(5, batch_dim=0), [(0, 2), (4, 5), (7, 12)], [[0, 1], [2]]),
        (TimeBatch(5, batch_dim=0), [(0, 1, SEG), (1, 2), (2, 3, EOS), (0, 1)], [[0], [1, 2], [3]]),
        (TimeBatch(5, drop_remainder=True), [(0, 1, SEG), (1, 6, SEG), (6, 7)], [[[1]]]),
        (TimeBatch(-1, batch_dim=0), [(0, 50), (50, 999, SEG), (999, 999)], [[0, 1], [2]]),
    ],
)
def test_time_batches(batch, stamps, expected):
    assert batches(batch, spans(*stamps)) == expected


@quick
@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=20), st.booleans())
def test_time_batches_lose_only_the_remainders_asked_for(items, drop):
    """Each message lasts 1 ms, so a window of 3 is three messages of a segment."""
    messages, segments = [], [[]]
    for number, (rows, cut) in enumerate(items):
        messages.append(Message([number] * rows, number, number + 1, SEG * cut))
        segments[-1].append([number] * rows)
        segments += [[]] * cut
    windows = [part[at : at + 3] for part in segments for at in range(0, len(part), 3)]
    expected = [list(itertools.chain(*w)) for w in windows if len(w) == 3 or not drop]
    assert batches(TimeBatch(3, batch_dim=0, drop_remainder=drop), messages) == expected


ROW = np.ones((1, 2), "f4")


@pytest.mark.parametrize(
    ("batch", "second", "words"),
    [
        (CountBatch(3), Message(ROW.T), r"message 1 is float32 \[2, 1\], but message 0 is"),
        (CountBatch(3), Message(ROW.astype("f8")), "message 1 is float64"),
        (CountBatch(3), Message(), "no data, which only one that carries EOS"),
        (TimeBatch(5), Message(flags=SEG), "no data, which only one that carries EOS"),
        (TimeBatch(5), Message(ROW, 2, 6), "a span of 6, past time_window=5"),
        (TimeBatch(5), Message(ROW, 4, 3), "starts at 4, after its end at 3"),
        (TimeBatch(-1), Message(ROW, 1, 3), "starts at 1, before the previous end at 2"),
        (TimeBatch(5, batch_dim=0), Message(ROW[:0], 2, 3), "an empty tensor"),
        (TimeBatch(5), Message(ROW.astype("i4"), 2, 3), "message 1 is int32"),
        (TimeBatch(5), Message(ROW[:, :1], 2, 3), "must agree in dtype and shape"),
        (TimeBatch(5, batch_dim=0), Message(ROW.T, 2, 3), "apart from axis 0"),
        (TimeBatch(5, batch_dim=1), Message(ROW[0], 2, 3), "no batch_dim=1"),
    ],
)
def test_a_batching_error_keeps_the_held_messages_in_the_dump(batch, second, words):
    with adump.capture("run.h5"), pytest.raises(AdumpError, match=words) as caught:
        batches(batch, [Message(ROW, 0, 2), second])
    assert caught.value.code == 100000
    with adump.open("run.h5") as dump:
        (op,) = dump.ops
        assert (op.type, op.name, op.status) == (type(batch).__name__, "x", "failed")
        assert (op.exception.return_code, op.inputs[0].attrs["end"]) == (100000, 2)
        held = [ROW] if second.data is None else [ROW, second.data]
        assert [tensor.numpy().tolist() for tensor in op.inputs] == [a.tolist() for a in held]
        assert [tensor.attrs["message"] for tensor in op.inputs] == list(range(len(held)))


def test_the_shape_may_change_between_batches():
    assert batches(CountBatch(2), [1, 2, [3], [4]]) == [[1, 2], [[3], [4]]]


def two_inputs():
    graph = Graph()
    graph.add("sum", plus, [graph.input("a", CountBatch(2)), graph.input("b")], priority=0)
    return Executor(graph)


def test_a_run_waits_for_a_batch_on_every_streamed_input():
    messages = [Message(n, input="a", id=n + 100) for n in range(4)]
    messages += [Message(10, input="b"), Message(20, input="b")]
    assert [(r["sum"].tolist(), r.messages) for r in two_inputs().stream(messages)] == [
        ([10, 11], {"a": (100, 101), "b": (0,)}),
        ([22, 23], {"a": (102, 103), "b": (1,)}),
    ]
    assert [r["sum"].tolist() for r in two_inputs().stream([1, 2], {"b": 5})] == [[6, 7]]


def test_a_batch_that_never_ran_is_an_error_and_is_kept():
    with adump.capture("run.h5"), pytest.raises(AdumpError, match="none for input 'b'"):
        list(two_inputs().stream([Message(5, input="a")]))
    with adump.open("run.h5") as dump:
        assert dump.ops[0].inputs[0].numpy().tolist() == [5]


@pytest.mark.parametrize("name", [None, "c"])
def test_a_message_must_say_which_of_several_inputs_it_is_for(name):
    with pytest.raises(AdumpError, match="must be the name of a streamed input: a, b"):
        list(two_inputs().stream([Message(1, input=name)]))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: CountBatch(0), "CountBatch.batch_size is 0, but must be an integer from 1"),
        (lambda: CountBatch(2.0), "batch_size is 2.0"),
        (lambda: CountBatch(3, slide_stride=4), "slide_stride is 4, but .* from 0 to 3"),
        (lambda: CountBatch(3, slide_stride=-1), "slide_stride is -1"),
        (lambda: CountBatch(3, timeout=-1), "timeout is -1"),
        (lambda: CountBatch(3, batch_dim="0"), "batch_dim is '0'"),
        (lambda: CountBatch(3, flag=2**31), "flag is 2147483648"),
        (lambda: CountBatch(3, padding="no"), "padding is 'no', but must be True or False"),
        (lambda: CountBatch(3, drop_remainder=None), "drop_remainder is None"),
        (lambda: TimeBatch(0), "time_window is 0, but must be whole milliseconds above 0, or -1"),
        (lambda: TimeBatch(-2), "time_window is -2"),
        (lambda: TimeBatch(5, batch_dim=-2), "batch_dim is -2"),
        (lambda: TimeBatch(5, time_interval=-1), "time_interval is -1"),
        (lambda: TimeBatch(5, timeout=0.5), "timeout is 0.5"),
        (lambda: TimeBatch(5, flag=None), "flag is None"),
        (lambda: TimeBatch(5, padding=1), "padding is 1"),
        (lambda: Message(1, flags=4), "flags is 4, but must be 0, EOS, SEG"),
        (lambda: Message(1, start=0.5), "start is 0.5"),
        (lambda: Message(1, id=-1), "id is -1"),
    ],
)
def test_invalid_settings(make, words):
    with pytest.raises(AdumpError, match=words) as caught:
        make()
    assert caught.value.code == 100000


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (CountBatch, "batch_dim", 1),
        (CountBatch, "flag", 1),
        (TimeBatch, "time_interval", 1),
        (TimeBatch, "timeout", 1),
        (TimeBatch, "flag", 1),
        (TimeBatch, "padding", True),
    ],
)
def test_a_reserved_field_warns_and_has_no_effect(kind, field, value):
    with pytest.warns(AdumpWarning, match=f"{field} is reserved.* no effect") as caught:
        batch = kind(2, **{field: value})
    assert caught[0].filename == __file__
    assert batches(batch, spans((0, 1), (1, 2), (2, 3))) == [[[0], [1]], [[2]]]


def test_drop_remainder_needs_a_window():
    with pytest.warns(AdumpWarning, match="drop_remainder needs a time_window above 0"):
        batch = TimeBatch(-1, drop_remainder=True)
    assert batches(batch, spans((0, 1))) == [[[0]]]
