"""`adump pack`."""

from pathlib import Path

import numpy as np
import pytest

import adump

X = np.random.default_rng(0).normal(size=(8, 64)).astype("f2")
SOFTMAX = np.exp(X.astype("f8")) / np.exp(X.astype("f8")).sum(0)


@pytest.mark.parametrize(
    "words",
    [
        ("--type", "aten.softmax", "--attr", "dim=0"),
        ("--type", "Softmax", "--attr", "axis=0"),
        ("--type", "SoftmaxCustom", "--reference", "aten.softmax(dim=0)"),
    ],
)
def test_a_built_in_reference_judges_the_files(cli, words):
    X.tofile("x.bin")
    wrong = SOFTMAX.copy()
    wrong[:, 48:] = 0
    for name, values in (("right", SOFTMAX), ("wrong", wrong)):
        values.astype("f2").tofile("y.bin")
        files = ("--input", "x.bin:fp16:8x64", "--output", "y=y.bin:row=8,column=64")
        assert cli("pack", *words, *files, "--dtype", "float16", "-o", f"{name}.h5").code == 0
    assert adump.diff("right.h5", strict=True).passed
    assert "columns 48..63" in adump.diff("wrong.h5").first_fault.diagnosis.where


def test_interpolation_from_npy_files(cli):
    x, weights = (np.arange(2 * 4 * n).reshape(2, 4, n).astype("c8") * 1j for n in (9, 4))
    for name, values in {"x": x, "w": weights, "y": weights @ x}.items():
        np.save(name, values)
    files = ("--input", "x.npy", "--input", "w.npy", "--output", "y.npy")
    cli("pack", "--type", "InterpByCoeff", *files, "-o", "case.h5")
    assert adump.diff("case.h5", strict=True).passed


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        ("x.bin", "x.bin"),
        ("x.bin:float16:8,65", "x.bin"),
        ("x.npy:float32", "holds float16 [8, 64]"),
        ("x.bin:float16:float32", "of the form"),
        ("missing.bin:float16", "does not exist"),
    ],
)
def test_a_file_that_does_not_fit_is_named(cli, tensor, words):
    X.tofile("x.bin")
    np.save("x", X)
    done = cli("pack", "--type", "K", "--input", tensor, "--output", "x.npy", "-o", "case.h5")
    assert (done.code, Path("case.h5").exists()) == (2, False)
    assert words in done.err


@pytest.mark.parametrize(
    ("op_type", "attr", "words"),
    [
        ("aten.add", "alhpa=2", "Did you mean 'alpha'"),
        ("aten.add", "alpha=two", "does not fit"),
        ("Resize", "mdoe=linear", "Did you mean 'mode'"),
    ],
)
def test_an_attribute_that_the_reference_would_ignore_is_refused(cli, op_type, attr, words):
    np.save("x", X)
    files = ("--input", "x.npy", "--input", "x.npy", "--output", "x.npy", "-o", "case.h5")
    done = cli("pack", "--type", op_type, "--attr", attr, *files)
    assert (done.code, Path("case.h5").exists()) == (2, False)
    assert words in done.err


def test_overwrite_replaces_the_output_but_no_input(cli):
    np.save("x", X)
    words = ("pack", "--type", "K", "--input", "x.npy", "--output", "x.npy", "--overwrite", "-o")
    assert [cli(*words, path).code for path in ("case.h5", "case.h5", "x.npy")] == [0, 0, 2]
