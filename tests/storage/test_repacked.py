"""A closed dump survives HDF5's own tools, and a rewritten one is trusted no more than before."""

import os
import shutil
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

import adump
from tests.support.dumps import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("h5repack"), reason="needs HDF5's tools")

LARGE = (np.arange(3 * 331 * 307) % 1013).astype(np.float32).reshape(3, 331, 307)  # over 1 MiB
SMALL = [np.arange(3000) + at for at in range(4)]  # together, several segments of the log
ARRAYS = [LARGE, LARGE.view(np.uint8).ravel(), LARGE[0].astype(">f8").T, LARGE > 5, *SMALL]


@pytest.fixture
def original():
    with adump.capture("run.h5"):
        for array in ARRAYS:
            adump.record("Copy")(lambda x: x)(array)
    return "run.h5"


def repack(source, options=""):
    subprocess.run(["h5repack", *options.split(), source, "new.h5"], check=True)
    return "new.h5"


@pytest.mark.parametrize(
    ("compress", "options"),
    [
        (False, ""),
        (False, "-f SHUF -f GZIP=1"),
        (False, "-L -f FLET"),
        (True, ""),
        (True, "-f NONE"),
    ],
)
def test_a_repacked_dump_opens_whole(cli, original, compress, options):
    if compress:
        cli("convert", original, "-o", original := "small.h5", "--compress")
    path = repack(original, options)
    with adump.open(path) as dump:
        assert (dump.problems, dump.incomplete) == ([], "")
        for op, array in zip(dump.ops, ARRAYS, strict=True):
            np.testing.assert_array_equal(op.outputs[0], array)
        np.testing.assert_array_equal(dump.ops[0].inputs[0][2, 100:, 5], LARGE[2, 100:, 5])
    assert cli("verify", path).code == 0
    assert cli("recover", path, "-o", "again.h5").code == 0
    assert cli("diff", "again.h5", original, "--strict").code == 0


@pytest.mark.parametrize("state", ["closed", "compressed"])
def test_the_releases_dumps_survive(cli, state):
    source = ROOT / f"tests/fixtures/format-1-{state}.h5"
    path = repack(source, "-f GZIP=9")
    assert cli("verify", path).code == 0
    assert cli("ls", path, "--json").json == cli("ls", source, "--json").json


def changed(file, name):
    file[name][0, 0, 0] = -1


def linked(file, name):
    del file[name]
    file[name] = h5py.ExternalLink("run.h5", name)


def linked_group(file, name):
    linked(file, "data")


def stored_outside(file, name):
    del file[name]
    LARGE.tofile("outside.bin")
    file.create_dataset(name, LARGE.shape, LARGE.dtype, external=[("outside.bin", 0, LARGE.nbytes)])


def with_a_plug_in(file, name):
    del file[name]
    file.create_dataset(name, LARGE.shape, LARGE.dtype, compression=307, allow_unknown_filter=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (changed, "fail their checksum"),
        (linked, "is a link"),
        (linked_group, "is a link"),
        (stored_outside, "no data in this file"),
        (with_a_plug_in, "plug-in"),
    ],
)
def test_what_was_changed_is_damage_and_the_rest_is_read(original, change, words):
    name = f"data/{adump.open(original).ops[0].inputs[0].digest}"
    with h5py.File(repack(original), "r+") as file:
        change(file, name)
    with adump.open("new.h5") as dump:
        with pytest.raises(adump.AdumpError, match=words):
            dump.ops[0].inputs[0].numpy()
        np.testing.assert_array_equal(dump.ops[-1].inputs[0], SMALL[-1])


def test_recover_writes_nothing_where_nothing_is_left(cli, original):
    os.truncate(repack(original), 100_000)
    os.truncate(original, 5000)
    for path, words in (("new.h5", "rewritten by an HDF5 tool"), (original, "no operator")):
        result = cli("recover", path, "-o", "again.h5")
        assert (result.code, Path("again.h5").exists()) == (2, False)
        assert words in result.err


@pytest.mark.parametrize("words", ["is missing", "scale-offset"])
def test_equal_digests_do_not_hide_what_shows_on_opening(words):
    with adump.capture("run.h5"):
        adump.record("Copy")(lambda x: x)(LARGE[0] / 7)
    if words == "is missing":
        with h5py.File(repack("run.h5"), "r+") as file:
            file["data"].clear()
    else:
        repack("run.h5", "-f SOFF=1,DS")
    result = adump.diff("new.h5", "run.h5")
    assert not result.passed
    assert words in result.problems[0]
    assert "/data/" in result.problems[0]
