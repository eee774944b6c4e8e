"""Folders of symbolic links, as data set caches make them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import adump
from tests.support import atb, cann

X = np.arange(6, dtype=np.float32)


def arrays():
    np.save("real/x.npy", X)


def ranks():
    for rank in (0, 1):
        with adump.capture("real/{rank}.h5", rank=rank):
            adump.record("Copy")(lambda x: x)(X)


def numbered():
    cann.write("real/12", [X], [X])
    Path("real/mapping.csv").write_text(f"12,{cann.file_name()}\n")


def msprobe():
    Path("real/dump_tensor_data").mkdir()
    np.save("real/dump_tensor_data/a.npy", X)
    output = '{"type": "Tensor", "dtype": "Float32", "shape": [6], "data_name": "a.npy"}'
    Path("real/dump.json").write_text(f'{{"data": {{"f": {{"output": [{output}]}}}}}}')


@pytest.mark.parametrize(
    "make", [arrays, ranks, numbered, msprobe, lambda: atb.write_round("real")]
)
def test_the_error_names_the_option_that_opens_them(cli, make):
    def link(source, target):
        blob = Path("blobs", str(len(list(Path("blobs").iterdir()))))
        Path(target).symlink_to(Path(shutil.copy(source, blob)).absolute())

    for folder in ("real", "blobs"):
        Path(folder).mkdir()
    make()
    shutil.copytree("real", "cache", copy_function=link)
    refused = cli("ls", "cache")
    assert (refused.code, "--follow-links" in refused.err) == (2, True)
    assert cli("diff", "cache", "real", "--follow-links", "--strict").code == 0
    assert adump.open("cache", follow_links=True).to_frame().equals(adump.open("real").to_frame())


def test_links_to_folders_are_followed_once():
    for folder in ("real", "cache"):
        Path(folder).mkdir()
    arrays()
    Path("cache/case").symlink_to("../real")
    Path("real/again").symlink_to(".")
    dump = adump.open("cache", follow_links=True)
    assert [op.name for op in dump.ops] == ["case/x"]
    assert "read already" in dump.problems[0]
