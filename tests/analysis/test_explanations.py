"""Each faulty kernel is written out here, apart from the search that must explain it."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import adump
from adump.analysis.diagnose import budget, diagnosis
from adump.report import diff_view
from tests.support.dumps import info, normal, write


def diff(reference, inputs, *outputs, **attrs):
    """One operator for each of `outputs`, all of the type K and on the same inputs."""
    dtype = inputs[0].dtype
    outputs = [y.astype(dtype) if y.dtype.kind in "fc" else y for y in outputs]
    path = write("run.h5", *(info("k", inputs, [y], "K", **attrs) for y in outputs), overwrite=True)
    return adump.diff(path, references={"K": reference})


def explain(reference, inputs, output, **attrs):
    return diff(reference, inputs, output, **attrs).first_fault.diagnosis


def with_pitch(x, pitch):
    return x.ravel()[np.arange(len(x))[:, None] * pitch + np.arange(x.shape[1])]


def put(array, key, values):
    array = array.copy()
    array[key] = values
    return array


def bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def linear(a, b, bias):
    return a @ b + bias


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def norm(x, variance=np.var, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(variance(x, -1, keepdims=True) + eps)


def attention(q, k, v, diagonal=0):
    return softmax(np.where(np.tri(len(q), k=diagonal), q @ k.T / 3, -np.inf)) @ v


def convolve(x, w, mode="constant"):
    return np.einsum("hwrs,rs->hw", sliding_window_view(np.pad(x, 1, mode), (3, 3)), w)


def pool(x, size=3):
    return sliding_window_view(x, 3, 1)[:, ::2, :size].max(-1)


def index_add(source, index):
    out = np.zeros((6, source.shape[1]))
    np.add.at(out, index, source)
    return out


def segments(x, offsets):
    return np.add.reduceat(x, offsets)


def gated(x, y):
    return x / (1 + np.exp(-x)) * y


A, B, BIAS = normal(0, 12, 40), normal(1, 40, 20), normal(2, 20)
RIGHT = A @ B + BIAS
LINEAR = linear, [A, B, BIAS]
Q, K, V = normal(3, 3, 12, 8)
IMAGE, TAPS = normal(4, 9, 11), normal(5, 3, 3)
INDEX, OFFSETS = np.arange(12) * 5 % 6, np.array([0, 3, 4, 9])
C, X = normal(6, 5, 4, dtype="c8"), normal(7, 4, 12, dtype="c8")
RUNNING = np.repeat(np.maximum.accumulate(A.reshape(12, 5, 8).max(-1), 1), 8, 1)
E = np.exp(A - A.max(1, keepdims=True))


def narrow_sum():
    total = np.zeros((12, 20), np.float32)
    for start in range(0, 40, 8):
        total = bf16(total + A[:, start : start + 8] @ B[start : start + 8])
    return total + BIAS


# name: the reference and its inputs, what the kernel gave, the kind, and words of the text
CASES = {
    "tail": (*LINEAR, A[:, :32] @ B[:32] + BIAS, "dropped term", "terms 32..39"),
    "any range": (*LINEAR, RIGHT + A[:, 7:18] @ B[7:18], "repeated term", "7..17 of the sum count"),
    "odd terms": (*LINEAR, A[:, ::2] @ B[::2] + BIAS, "dropped term", "odd index"),
    "one tile only": (
        *LINEAR,
        put(RIGHT, np.s_[8:], (A[:, :32] @ B[:32] + BIAS)[8:]),
        "dropped term",
        "only in the part that is wrong",
    ),
    "any pitch": (*LINEAR, with_pitch(A, 37) @ B + BIAS, "wrong stride", "pitch of 37, not 40"),
    "layout": (*LINEAR, A @ B.reshape(20, 40).T + BIAS, "transposed", "as [20, 40] in memory"),
    "pointer": (*LINEAR, A @ B[np.arange(40) % 8] + BIAS, "repeated", "i % 8"),
    "bias": (*LINEAR, RIGHT + 2 * BIAS, "input scaled", "counted 3 times"),
    "bias by row": (*LINEAR, A @ B + BIAS[:12, None], "wrong broadcast", "axis 0"),
    "relu": (*LINEAR, np.maximum(RIGHT, 0), "saturation", "ReLU"),
    "accumulator": (*LINEAR, narrow_sum(), "lower precision", "bfloat16, rounded after each 8"),
    "not cleared": (*LINEAR, (A @ B).cumsum(0) + BIAS, "accumulated", "1 before it along axis 0"),
    "overrun": (*LINEAR, put(RIGHT, np.s_[1:, :4], 0), "overrun", "4 padding lanes"),
    "store": (
        *LINEAR,
        np.pad(RIGHT, [(0, 0), (0, 3)]).ravel()[:240].reshape(12, 20),
        "wrong stride",
        "stored with a row pitch of 23, not 20",
    ),
    "within a tile": (
        *LINEAR,
        RIGHT.reshape(3, 4, 5, 4).transpose(0, 3, 2, 1).reshape(12, 20),
        "transposed",
        "each tile of 4 x 4",
    ),
    "under an activation": (
        lambda a, b: np.maximum(a @ b, 0),
        [A, B],
        np.maximum(A @ B + A[:, 8:16] @ B[8:16], 0),
        "repeated term",
        "8..15",
    ),
    "complex": (np.matmul, [C, X], C @ X - 1j * C.imag @ X.real, "wrong complex product", "cross"),
    "padding": (softmax, [A], softmax(np.pad(A, [(0, 0), (0, 8)]))[:, :40], "padding counted", "8"),
    "online": (
        softmax,
        [A],
        E / np.exp(A - RUNNING).sum(1, keepdims=True),
        "online softmax",
        "not rescaled when the running maximum grows (blocks of 8)",
    ),
    "variance": (
        norm,
        [A],
        norm(A, lambda x, *axis, **more: np.var(x, *axis, ddof=1, **more)),
        "scaled",
        "39, not 40",
    ),
    "any epsilon": (norm, [A], norm(A, eps=0.0037), "wrong epsilon", "eps=0.0037"),
    "mask": (attention, [Q, K, V], attention(Q, K, V, 1), "mask changed", "off by one"),
    "border": (
        convolve,
        [IMAGE, TAPS],
        convolve(IMAGE, TAPS, "reflect"),
        "wrong padding",
        "reflect",
    ),
    "window": (pool, [IMAGE], pool(IMAGE, 2), "wrong window", "ends one early"),
    "carry": (
        lambda x: x.cumsum(1),
        [A],
        A.reshape(12, 4, 10).cumsum(2).reshape(12, 40),
        "wrong carry",
        "blocks of 10",
    ),
    "race": (
        index_add,
        [A, INDEX],
        put(np.zeros((6, 40)), INDEX, A),
        "lost update",
        "only the last",
    ),
    "segments": (
        segments,
        [A, OFFSETS],
        segments(A, OFFSETS) - A[OFFSETS],
        "dropped term",
        "first",
    ),
    "lanes": (lambda x: x.max(1), [A], A[:, np.arange(40) % 8 < 4].max(1), "dropped term", "4..7"),
    "index": (lambda t, i: t[i], [B, INDEX], B[INDEX + 1], "wrong index", "one too high"),
    "own formula": (gated, [Q, K], Q / (1 + np.exp2(-Q)) * K, "wrong step", "is done as exp2"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bug_is_explained(name):
    reference, inputs, output, kind, words = CASES[name]
    found = explain(reference, inputs, output)
    assert words in found.text
    assert found.kind == kind


def test_bfloat16():
    a, b = (x.astype(ml_dtypes.bfloat16) for x in (A, B))
    found = explain(np.matmul, [a, b], bf16(A)[:, :36] @ bf16(B)[:36])
    assert found.text.startswith("terms 36..39 of the sum are missing")


def test_a_cast_that_truncates():
    x = A.astype(ml_dtypes.bfloat16)
    cut = ((bf16(A) * np.float32(1.7)).view("u4") & 0xFFFF0000).view("f4").astype(x.dtype)
    path = write("run.h5", info("k", [x], [cut], "K"))
    result = adump.diff(path, references={"K": lambda x: x * 1.7}, rtol=2**-8, atol=0)
    assert result.first_fault.diagnosis.kind == "truncated"


def test_an_argument():
    found = explain(lambda x, shift: x * x + shift, [A], A * A + 0.25, shift=1.5)
    assert "matches shift=0.25, but the operator says shift=1.5" in found.text


def test_two_causes_that_fit_equally_are_both_given():
    x = normal(0, 30, 4) - 1
    found = explain(lambda x: x.max(1), [x], np.maximum(x.max(1), 0))
    assert "ReLU" in found.text
    assert "; or the maximum starts at 0" in found.text


SMALL = normal(8, 8, 6), normal(9, 6, 10)
PRODUCT = np.matmul(*SMALL)
TAILLESS = SMALL[0][:, :4] @ SMALL[1][:4]
SCATTERED = normal(10, 8, 10) > 0.5


@pytest.mark.parametrize(
    ("output", "pattern"),
    [
        (normal(11, 8, 10), "unrelated to the right ones"),
        (PRODUCT * np.linspace(2, 3, 8)[:, None], "each row is scaled by its own factor"),
        (PRODUCT * np.linspace(1.0001, 1.0004, 8)[:, None], "from 1.0001 to 1.0004"),
        (PRODUCT + normal(12, 10), "along axis 0 is off by its own constant"),
        (np.where(SCATTERED, 0, PRODUCT), "all zero"),  # no tile is shaped like that
        (np.where(SCATTERED, TAILLESS, PRODUCT), ""),  # the right elements contradict the tail
        (put(TAILLESS, np.s_[2, :4], 1e-3), ""),  # nearly the tail, by the L2 norm
    ],
    ids=range(7),
)
def test_what_no_cause_predicts_is_only_described(output, pattern):
    found = explain(np.matmul, SMALL, output)
    assert (found.kind, found.text) == ("", "")
    assert pattern in found.pattern


def test_one_number_is_too_little_to_fit_a_range_to():
    assert explain(np.sum, [A[0]], np.array(1.2345)).kind == ""


def test_an_overflowing_softmax_is_not_called_unwritten():
    x = A * 60
    with np.errstate(all="ignore"):
        found = explain(softmax, [x], np.exp(x) / np.exp(x).sum(1, keepdims=True))
    assert (found.kind, "maximum is not subtracted" in found.text) == ("overflow", True)


def test_a_stalled_accumulator_is_not_called_saturation():
    x = (np.abs(normal(0, 8, 600)) / 10 + 0.8).astype(ml_dtypes.bfloat16)
    found = explain(lambda x: x.sum(1), [x], x.cumsum(1)[:, -1].astype("f4"))
    assert (found.kind, "accumulator is bfloat16" in found.text) == ("lower precision", True)


@pytest.mark.parametrize(
    ("shape", "key", "words"),
    [
        (
            (2, 9, 9),
            np.pad(np.zeros((2, 7, 7), bool), [(0, 0), (1, 1), (1, 1)], constant_values=1),
            "borders",
        ),
        ((9, 9), ~np.tri(9, dtype=bool), "above a diagonal"),
        ((300, 200), np.arange(60_000).reshape(300, 200) >= 1 << 15, "from flat offset 2^15"),
    ],
    ids=range(3),
)
def test_outlines(shape, key, words):
    right = normal(0, *shape)
    wrong = np.where(key, right + 3 + normal(1, *shape) ** 2, right)
    paths = [write(f"{n}.h5", info("op", [], [y])) for n, y in enumerate((wrong, right))]
    assert words in adump.diff(*paths).first_fault.diagnosis.where


def test_a_large_call_is_searched_on_a_window_and_confirmed_on_the_whole():
    a, b = normal(0, 600, 70), normal(1, 70, 600)
    sizes = []

    def reference(a, b):
        sizes.append(len(a) * b.shape[1])
        return a @ b

    wrong = a[:, :64] @ b[:64]
    assert "terms 64..69" in explain(reference, [a, b], wrong).text
    assert np.median(sizes) < 600 * 600 / 4


def test_a_cause_that_fits_only_the_window_is_refused(monkeypatch):
    monkeypatch.setattr(budget, "WHOLE_ELEMENTS", 200)
    monkeypatch.setattr(budget, "WINDOW_ELEMENTS", 200)
    a, b = normal(0, 24, 6), normal(1, 6, 24)
    assert "terms 4..5" in explain(np.matmul, [a, b], a[:, :4] @ b[:4]).text
    assert (
        explain(np.matmul, [a, b], put(a[:, :4] @ b[:4], np.s_[20:], normal(2, 4, 24))).kind == ""
    )


@pytest.mark.parametrize(
    ("limit", "words"), [("SECONDS", "stopped at its limit"), ("MOST_ELEMENTS", "cannot be cut")]
)
def test_a_spent_budget_is_reported(monkeypatch, limit, words):
    monkeypatch.setattr(budget, limit, 0)
    result = diff(np.matmul, SMALL, TAILLESS)
    assert result.first_fault.diagnosis.kind == ""
    assert words in result.first_fault.diagnosis.limit
    assert words in " ".join(" ".join(diff_view.diff_lines(result)).split())


def test_faults_with_one_cause_are_grouped_and_hide_no_other():
    count = diagnosis.MOST_SEARCHES + 5
    result = diff(np.matmul, SMALL, *[TAILLESS] * count, -PRODUCT)
    assert [op.diagnosis.like for op in result.faults] == [None, *[0] * (count - 1), None]
    text = " ".join(" ".join(diff_view.diff_lines(result)).split())
    assert f"{count - 1} more like it" in text
    assert "looks like negated" in text


def test_a_wrong_epsilon_is_explained_under_onnx(monkeypatch):
    pytest.importorskip("onnxruntime")
    from tests.support.onnx_models import capture_node, spoil

    spoil(monkeypatch, "LayerNormalization", lambda y, given: norm(given[0], eps=1e-3).astype("f4"))
    path = capture_node("LayerNormalization", A[:4, :16].copy(), np.ones(16, "f4"))
    found = adump.diff(path).first_fault.diagnosis
    assert (found.kind, "eps=0.001" in found.text) == ("wrong epsilon", True)
