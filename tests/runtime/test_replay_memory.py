"""A replay gives a kernel the memory that it had, and passes new results on by their places."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import adump
from adump.model.records import Place
from adump.runtime import replay
from adump.storage.copy import write_copy


def numbers(*shape):
    return np.arange(1.0, np.prod(shape) + 1, dtype="f4").reshape(shape)


def record(kernel, *arguments):
    with adump.capture("run.h5"):
        adump.record("K")(kernel)(*arguments)


def replayed(kernel, reference, **options):
    """The outcome, and the verdict on the new dump."""
    (entry,) = replay("run.h5", "out.h5", kernels={"K": kernel}, overwrite=True, **options)
    with pytest.MonkeyPatch.context() as patch:  # finding the cause takes far longer
        patch.setattr("adump.analysis.schedule.tasks.diagnose", lambda *_, **__: None)
        return entry.outcome, adump.diff("out.h5", references={"K": reference}).ops[0].verdict


def ignores_strides(x):
    return -as_strided(x, x.shape, np.empty(x.shape, x.dtype).strides)


@pytest.mark.parametrize(
    "view",
    [lambda a: a[:, 1:5], lambda a: a[::2, ::3], lambda a: a.T, lambda a: a[2:0:-1, :4]],
)
def test_a_kernel_that_ignores_strides_stays_wrong_until_it_is_mended(view):
    record(ignores_strides, view(numbers(6, 8)))
    assert replayed(ignores_strides, np.negative) == ("same", "fault")
    assert replayed(lambda x: -x, np.negative) == ("changed", "match")


def test_a_replay_of_a_replay_is_as_faithful():
    record(ignores_strides, numbers(6, 8)[:, 1:5])
    replay("run.h5", "first.h5", kernels={"K": lambda x: -x})
    Path("first.h5").rename("run.h5")
    assert replayed(ignores_strides, np.negative) == ("changed", "fault")


def test_a_broadcast_input_is_not_expanded():
    record(np.negative, np.broadcast_to(numbers(8), (3, 8)))
    assert replayed(ignores_strides, np.negative) == ("changed", "fault")


def test_an_output_keeps_its_strides():
    def kernel(x, out):
        as_strided(out, (out.size,), (4,))[:] = x.ravel()

    def mended(x, out):
        out[...] = x

    record(kernel, numbers(3, 4), np.zeros((3, 8), "f4")[:, ::2])
    assert replayed(kernel, lambda x: x) == ("same", "fault")
    assert replayed(mended, lambda x: x) == ("changed", "match")


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_copy_between_overlapping_ranges_stays_wrong(wrap):
    def forwards(x, out):
        for at in range(len(x)):
            out[at] = x[at]

    def backwards(x, out):
        for at in reversed(range(len(x))):
            out[at] = x[at]

    memory = wrap(numbers(10))
    record(forwards, memory[1:8], memory[3:])
    assert replayed(forwards, lambda x: x, poison=True) == ("same", "fault")
    assert replayed(backwards, lambda x: x) == ("changed", "match")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_tensor_keeps_its_storage_offset(dtype):
    record(lambda x: x.clone(), torch.arange(24, dtype=dtype).view(4, 6)[1:, 2:].T)
    seen = []
    replayed(lambda x: seen.append((x.storage_offset(), x.stride(), x.dtype)) or x, lambda x: x)
    assert seen == [(8, (1, 6), dtype)]


def test_poison_shows_what_zeros_hid(cli):
    Path("kernel.py").write_text("def relu(x, out):\n    out[x > 0] = x[x > 0]\n")

    def relu(x, out):
        out[x > 0] = x[x > 0]

    record(relu, numbers(8) - 3, np.zeros(8, "f4"))
    assert replayed(relu, lambda x: np.maximum(x, 0)) == ("same", "match")
    done = cli("replay", "run.h5", "-o", "p.h5", "--kernel", "K=kernel.py:relu", "--poison")
    assert "3 of the 8 elements of output 0 were never written" in done.out
    assert adump.diff("p.h5").first_fault.rule == "holds_poison"


def rewritten(**fields):
    x = adump.Tensor.of(numbers(4, 4), **fields)
    op = adump.Operator(0, "K", "k", inputs=(x,), outputs=(adump.Tensor.of(-numbers(4, 4)),))
    write_copy(adump.Dump(Path("made"), "made", [op]), Path("run.h5"))


@pytest.mark.parametrize(
    "fields",
    [
        {"memory_strides": (2**40, 4)},
        {"memory_strides": (2**63, -(2**70))},
        {"memory_strides": (4,)},
        {"memory_strides": (-16, 4), "place": Place(0, 8)},
    ],
)
def test_absurd_strides_are_refused(fields, cli):
    rewritten(**fields)
    done = cli("replay", "run.h5", "-o", "out.h5", "--kernel", "K=numpy:negative")
    assert (done.code, Path("out.h5").exists()) == (2, False)
    assert "op 0 of run.h5 cannot be replayed" in done.err


def test_a_far_offset_costs_nothing():
    rewritten(place=Place(0, 2**60 + 12))
    assert replayed(lambda x: -x, np.negative) == ("same", "match")


def test_strides_without_a_place_are_rebuilt():
    rewritten(memory_strides=(32, 4))
    assert replayed(lambda x: -x, np.negative) == ("same", "match")
    assert replayed(ignores_strides, np.negative) == ("changed", "fault")


def program(scale):
    """Results are read through views, and as pieces of a buffer that is partly overwritten."""

    def fill(x, out):
        out[...] = scale * x

    def mark(out):
        out[...] = -1

    kernels = {"Scale": lambda x: scale * x, "Fill": fill, "Mark": mark}
    kernels["Square"] = lambda x: x * x
    call = {name: adump.record(name)(kernel) for name, kernel in kernels.items()}
    with adump.capture(f"{scale}.h5"):
        made, cache = call["Scale"](numbers(4, 6)), numbers(5, 6)
        call["Square"](made[::-1, 1::2])
        call["Fill"](made[1:3], cache[:2])
        call["Mark"](cache[:, 2])
        call["Square"](cache.T[1:])
        call["Square"](call["Scale"](numbers(4, 6).T)[2])
    return kernels


def test_a_replay_with_other_kernels_gives_what_a_run_with_them_gives():
    program(0)  # its results are all alike, so that digests could not link them
    replay("0.h5", "out.h5", kernels=program(3))
    with adump.open("out.h5") as ours, adump.open("3.h5") as due:
        for op, other in zip(ours.ops, due.ops, strict=True):
            for tensor, partner in zip(op.tensors, other.tensors, strict=True):
                np.testing.assert_array_equal(tensor.numpy(), partner.numpy())


def test_source_data_is_not_taken_for_the_result_of_a_kernel_that_did_nothing():
    x = numbers(4)
    with adump.capture("run.h5"):
        adump.record("K")(lambda x: x.copy())(x)
        adump.record("Next")(lambda x: x + 1)(x)
    report = replay("run.h5", "out.h5", kernels={"K": lambda x: -x, "Next": lambda x: x + 1})
    assert [entry.outcome for entry in report] == ["changed", "same"]
