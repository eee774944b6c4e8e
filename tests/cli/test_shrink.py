"""`adump shrink`, the guards of `replay`, and the commands that adump suggests."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import adump

KERNELS = """
import numpy as np

def product(a, b):
    return a @ b

def tail(a, b):
    whole = max(a.shape[1] // 32 * 32, 32)
    return a[:, :whole] @ b[:whole]

def clipped(a, b):
    return np.minimum(a, 50) @ b

def sized(a, b, out, k):
    out[...] = a[:, : k - k // 20] @ b[: k - k // 20]

def spills(a, b, out, k):
    out[...] = a @ b
    np.lib.stride_tricks.as_strided(out, (out.size + 1,), (4,))[-1] = 0

def crashes(a, b, out, k):
    import os
    if k > 5:
        os.abort()
    out[...] = a @ b
"""
REFERENCE = ("--reference", "K=k.py:product")


def record(name, m=40, k=70, n=50, path="run.h5"):
    Path("k.py").write_text(KERNELS)
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype("f4") for shape in [(m, k), (k, n)])
    a[17, 23] = 100
    more = (np.zeros((m, n), "f4"), k) if name == "sized" else ()
    with adump.capture(path):
        adump.record("K")(runpy.run_path("k.py")[name])(a, b, *more)


def shrunk(cli, *words):
    done = cli("shrink", "run.h5", "-o", "small.h5", *REFERENCE, *words)
    assert done.code == 0, done.err
    assert cli(*suggested(done.out)[0]).code == 1
    with adump.open("small.h5") as dump:
        op = dump.ops[0]
        return op, [tensor.numpy() for tensor in op.inputs]


def suggested(out):
    return [shlex.split(line) for line in re.findall(r"(?m)^  \w+ +adump (.*)", out)]


@pytest.mark.parametrize("sizes", [(40, 70, 50), (70, 70, 70)])
def test_axes_are_cut_while_the_fault_remains(cli, sizes):
    record("tail", *sizes)
    _, (a, b) = shrunk(cli, "--kernel", "K=k.py:tail")
    assert a.shape[1] == len(b) == 33
    assert max(len(a), b.shape[1]) <= 8


def test_a_fault_of_one_value_is_cut_out_from_the_middle(cli, verdicts_only):
    record("clipped")
    _, (a, b) = shrunk(cli, "--kernel", "K=k.py:clipped")
    assert a.tolist() == [[100]]
    assert b.shape == (1, 1)


def test_a_size_that_is_an_argument_is_cut_too(cli, verdicts_only):
    record("sized")
    op, (a, _) = shrunk(cli, "--kernel", "K=k.py:sized")
    assert op.attrs["k"] == a.shape[1] == 20


def test_a_crash_is_shrunk(cli):
    record("sized")
    op, (a, _) = shrunk(cli, "--kernel", "K=k.py:crashes")
    assert (op.exception.type, a.shape) == ("crash", (1, 6))


@pytest.mark.parametrize("sizes", [(40, 70, 50), (70, 70, 70)])
def test_without_a_kernel_the_summed_axis_stays_whole(cli, sizes):
    record("tail", *sizes)
    op, (a, b) = shrunk(cli)
    assert a.shape[1] == 70
    assert max(op.outputs[0].shape) <= 8
    with adump.open("small.h5") as dump:
        np.testing.assert_allclose(dump.ops[0].outputs[0], a[:, :64] @ b[:64], rtol=1e-3)


@pytest.mark.parametrize("words", [(), ("--kernel", "K=k.py:product")])
def test_a_right_operator_has_nothing_to_shrink(cli, words):
    record("product")
    done = cli("shrink", "run.h5", "-o", "small.h5", *REFERENCE, *words)
    assert (done.code, Path("small.h5").exists()) == (2, False)
    assert "--kernel" in done.err


@pytest.mark.parametrize(
    ("kernel", "words"), [("spills", "4 bytes past the end of out"), ("crashes", "Abort")]
)
def test_a_replay_under_guard(cli, kernel, words):
    record("sized")
    done = cli("replay", "run.h5", "-o", "new.h5", "--kernel", f"K=k.py:{kernel}", "--guard")
    assert done.code == 1
    assert words in done.out
    assert adump.diff("new.h5").first_fault.verdict == "failed"
    same = cli("replay", "run.h5", "-o", "same.h5", "--kernel", "K=k.py:sized", "--repeat", 5)
    assert "1 same" in same.out


@pytest.mark.parametrize("against", [REFERENCE, ("golden.h5",)])
def test_the_suggested_commands_find_the_fault_again(cli, against, verdicts_only):
    record("product", path="golden.h5")
    record("tail")
    for _ in range(2):  # the second time, the first names are taken
        *cutting, judging = suggested(cli("diff", "run.h5", *against).out)
        assert [cli(*words).code for words in cutting] == [0] * (2 if against[1:] == () else 1)
        assert cli(*judging).code == 1


def test_the_suggested_commands_keep_the_dtype(cli):
    np.float32([1, 2, 3, 4]).tofile("a.bin")
    np.float32([1, 2, 3, np.nan]).tofile("b.bin")
    *cutting, judging = suggested(cli("diff", "b.bin", "a.bin", "--dtype", "float32").out)
    assert all("--dtype" in words and cli(*words).code == 0 for words in cutting)
    assert "float32" in cli(*judging).out
    (showing,) = suggested(cli("ls", "b.bin", "--dtype", "float32", "--nonfinite").out)
    assert "float32" in cli(*showing).out


def test_a_replay_suggests_its_references(cli):
    record("tail")
    done = cli("replay", "run.h5", "-o", "new.h5", "--kernel", "K=k.py:product", *REFERENCE)
    assert cli(*suggested(done.out)[0]).code == 0


@pytest.mark.parametrize(
    "words",
    [
        ("shrink", "run.h5", *REFERENCE, "-o", "k.py"),
        ("replay", "run.h5", "--kernel", "K=k.py:product", "-o", "k.py"),
        ("diff", "run.h5", *REFERENCE, "--html", "k.py"),
        ("diff", "run.h5", "--rules", "rules.toml", "--html", "rules.toml"),
        ("convert", "arrays", "-o", "arrays/x.npy"),
    ],
)
def test_no_command_replaces_what_it_reads(cli, words, verdicts_only):
    record("tail")
    Path("rules.toml").write_text("# none")
    Path("arrays").mkdir()
    np.save("arrays/x", [1.0])
    before = Path(words[-1]).read_bytes()
    assert "is also being read" in cli(*words, "--overwrite").err
    assert Path(words[-1]).read_bytes() == before


REVERSING = """
import adump

def wrong(x, out):
    for at in range(len(x)):
        out[at] = x[-1 - at]

def right(x, out):
    out[:] = x[::-1].copy()

adump.reference("Reverse")(lambda x: x[::-1].copy())
"""


def reverse_in_place(*lengths):
    Path("k.py").write_text(REVERSING)
    kernel = adump.record("Reverse")(runpy.run_path("k.py")["wrong"])
    with adump.capture("run.h5"):
        for length in lengths:
            kernel(x := np.arange(length, dtype="f4"), x)


def test_an_output_may_overlap_an_input(cli):
    reverse_in_place(4)
    words = ("--kernel", "Reverse=k.py:right", "--reference", "k.py")
    assert "shows no fault" in cli("shrink", "run.h5", "-o", "small.h5", *words).err


def test_the_suggested_commands_load_a_file_that_registers_references(cli, verdicts_only):
    reverse_in_place(4, 6)
    given = ("run.h5", "--reference", "k.py")
    for words in (("shrink", "--op", 0), ("replay", "--kernel", "Reverse=k.py:wrong")):
        done = cli(*words, *given, "-o", "new.h5", "--overwrite")
        assert suggested(done.out)[0] == ["diff", "new.h5", "--reference", "k.py"]
    commands = suggested(cli("diff", *given).out)
    assert [cli(*words).code for words in commands] == [0, 1, 0, 1]
