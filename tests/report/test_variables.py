"""Every report calls a tensor by its variable, where the dump has that name."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import adump
from adump.model.dump import Dump
from adump.storage.copy import write_copy
from tests.support.dumps import info, normal, write

NAMES = ["layers.0.o_proj.weight", "layers.1.o_proj.weight"]


def named(path, kernel, spoil=lambda weight: weight):
    """Two products, whose second inputs are the variables `NAMES`."""
    pairs = [(normal(at, 8, 16), spoil(normal(10 + at, 16, 16))) for at in range(2)]
    infos = (info(f"mm{at}", pair, [kernel(*pair)], "Mm") for at, pair in enumerate(pairs))
    with adump.open(write("plain.h5", *infos, overwrite=True)) as dump:
        ops = [
            replace(op, inputs=(op.inputs[0], replace(op.inputs[1], variable=name)))
            for op, name in zip(dump.ops, NAMES, strict=True)
        ]
        write_copy(Dump(dump.path, dump.format, ops), Path(path))
    return path


def words(outcome):
    return " ".join(outcome.out.split())


def test_an_explanation_names_the_variable_and_faults_of_one_cause_stay_together(cli):
    adump.reference("Mm")(lambda x, w: x @ w)
    named("run.h5", lambda x, w: x @ w.T)
    first, second = adump.diff("run.h5").faults
    assert second.diagnosis.like == first.index
    assert [op.diagnosis.variables for op in (first, second)] == [f"input 1 is {n}" for n in NAMES]
    assert f"(input 1 is {NAMES[0]})" in words(cli("diff", "run.h5", "--html", "page.html"))
    assert NAMES[0] in Path("page.html").read_text()


def test_a_changed_weight_is_named(cli):
    named("run.h5", np.matmul, lambda weight: 2 * weight)
    assert NAMES[0] in adump.diff("run.h5", named("good.h5", np.matmul)).ops[0].reason


@pytest.mark.parametrize("command", [("show", "run.h5", 0), ("ls", "run.h5", "--nonfinite")])
def test_inspecting_names_it(command, cli):
    named("run.h5", np.matmul, lambda weight: weight * np.nan)
    assert NAMES[0] in cli(*command).out


def test_the_name_picks_the_tensor_and_outlives_a_cut_and_a_replay(cli):
    named("run.h5", np.matmul)
    assert cli("export", "run.h5", "--op", 1, "--tensor", NAMES[1], "-o", "w.npy").code == 0
    np.testing.assert_array_equal(np.load("w.npy"), normal(11, 16, 16))
    cli("convert", "run.h5", "--op", 1, "-o", "cut.h5")
    adump.runtime.replay("cut.h5", "again.h5", kernels={"Mm": lambda x, w: x @ w})
    assert list(adump.open("again.h5").to_frame()["variable"]) == ["", NAMES[1], ""]
