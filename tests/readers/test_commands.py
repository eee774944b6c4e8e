"""The commands, on other tools' dumps."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

import adump
from tests.support import cann
from tests.support.cann import file_name, write

X = np.arange(24, dtype=np.float16).reshape(2, 3, 2, 2)
MSPROBE = Path(__file__).parent / "fixtures" / "msprobe"
STEP = Path("dump/20261201093000/0/net/1/0")


@pytest.fixture
def tree():
    for task, name in enumerate(("net/conv", "net/relu", "net/pool"), 1):
        tensors = ([cann.laid_out(X + at, "NC1HWC0", "NCHW")] for at in (task, task + 1))
        write(STEP / file_name(name.replace("/", "_"), task), *tensors, name=name)
    return "dump"


def verdicts(outcome):
    return [op["verdict"] for op in outcome.json["ops"]]


def test_two_raw_files(cli):
    X.tofile("out.bin")
    X.tofile("golden.bin")
    assert cli("diff", "out.bin", "golden.bin", "--dtype", "float16").code == 0
    np.where(X == 7, 9, X).tofile("golden.bin")
    outcome = cli("diff", "out.bin", "golden.bin", "--dtype", "float16", "--shape", "2,3,2,2")
    assert (outcome.code, "[0, 1, 1, 1]" in outcome.out) == (1, True)
    outcome = cli("diff", "out.bin", "golden.bin")
    assert (outcome.code, "--dtype" in outcome.err) == (2, True)


def test_a_tree_against_msaccucmps_references(cli, tree):
    Path("golden").mkdir()
    for at, name in enumerate(("net_conv", "net_relu", "net_pool")):
        np.save(f"golden/{name}.0.{cann.TIME + at}.npy", X + at + 2)
    assert verdicts(cli("diff", tree, "golden", "--json")) == ["match"] * 3
    np.save(f"golden/net_relu.0.{cann.TIME + 1}.npy", -X)
    assert verdicts(cli("diff", tree, "golden", "--json")) == ["match", "fault", "match"]


@pytest.mark.parametrize(("error", "verdict"), [(0, "match"), (1e-3, "fault")])
def test_an_interpolation_is_judged_straight_from_its_file(cli, error, verdict):
    random = np.random.default_rng(0)
    x, coefficient = (
        random.normal(size=(*shape, 2)).astype("f4").view("c8")[..., 0]
        for shape in ((2, 2, 8), (2, 12, 2))
    )
    out = (np.einsum("blr,brs->bls", coefficient, x) + error).astype("c8")
    path = write(file_name(type="InterpByCoeffOperation"), [x, coefficient], [out])
    assert verdicts(cli("diff", path, "--json")) == [verdict]


def test_ls_names_the_first_overflow(cli, tree):
    cann.write_record(STEP, cann.old_record(7, 3, core=0x100), time=40)
    cann.write_record(STEP, cann.old_record(7, 2, core=0x20), time=41)
    first = next(line for line in cli("ls", tree).out.splitlines() if "Overflow" in line)
    assert "net/relu" in first


@pytest.mark.parametrize("damage", ["junk", "cut"])
def test_a_damaged_tree_passes_neither_diff_nor_verify(cli, tree, damage):
    shutil.copytree(tree, "whole")
    path = STEP / file_name("net_pool", 3)
    os.truncate(path, 3 if damage == "junk" else path.stat().st_size - 1)
    for command in (["verify", tree], ["diff", tree, "whole"], ["diff", tree, tree]):
        assert cli(*command).code == 1
    assert cli("diff", "whole", tree).code == 1


def sources():
    np.savez("a.npz", x=X, y=X.T)
    Path("statistic.csv").write_text(cann.MINDSPORE_CSV)
    narrow = [cann.tensor(b"\x08\x6f", dtype=number, shape=(2,)) for number in (29, 33, 35)]
    return ["a.npz", "statistic.csv", MSPROBE / "md5", write(file_name(), narrow, narrow)]


@pytest.mark.parametrize("options", [[], ["--compress"]])
def test_every_source_converts_and_matches_its_copy(cli, tree, options):
    for source in (tree, *sources()):
        assert cli("convert", source, "-o", "copy.h5", "--overwrite", *options).code == 0
        outcome = cli("diff", "copy.h5", source, "--json")
        expected = ["match" if op.outputs else "unchecked" for op in adump.open(source).ops]
        assert (outcome.code, verdicts(outcome)) == (0, expected), source


def test_compression_uses_hdf5s_own_filters(cli):
    write(file_name(), [np.arange(1 << 18, dtype=np.int32)])
    assert cli("convert", file_name(), "-o", "copy.h5", "--compress").code == 0
    with h5py.File("copy.h5") as file:
        (dataset,) = file["data"].values()
        assert dataset.compression == "gzip"
        np.testing.assert_array_equal(dataset, np.arange(1 << 18))


def changed_msprobe(change):
    shutil.copytree(MSPROBE / "md5", "changed")
    (path,) = Path("changed").rglob("dump.json")
    dump = json.loads(path.read_text())
    change(dump["data"])
    path.write_text(json.dumps(dump))
    return "changed"


@pytest.mark.parametrize("maximum", [99.0, float("nan"), float("inf")])
def test_msprobe_statistics_name_the_faulty_call(maximum):
    name = "Functional.relu.0.forward"
    changed = changed_msprobe(lambda data: data[name]["output"][0].update(Max=maximum, md5="0"))
    assert adump.diff(changed, MSPROBE / "md5").first_fault.name == name


def test_a_raw_file_takes_the_other_sides_shape_unless_it_is_given_one(cli):
    X.tofile("out.bin")
    np.save("golden.npy", X)
    command = "diff", "out.bin", "golden.npy", "--dtype", "float16"
    assert (cli(*command).code, cli(*command, "--shape", "24").code) == (0, 1)


@pytest.mark.parametrize(("earlier", "verdict"), [(False, "fault"), (True, "inherited")])
def test_a_gradient_is_at_fault_only_if_nothing_earlier_differs(earlier, verdict):
    name = "Module.fc.Linear.parameters_grad.0"

    def change(data):
        data[name]["bias"][0].update(Max=99.0, md5="0")
        if earlier:
            data["Functional.relu.0.forward"]["output"][0].update(Max=99.0, md5="0")

    ops = adump.diff(changed_msprobe(change), MSPROBE / "md5").ops
    assert [op.verdict for op in ops if op.name == name] == [verdict]


def test_uninitialised_memory_is_no_fault():
    for folder, value in (("a", 1.0), ("b", 2.0)):
        output = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [1], "Max": value}
        data = {"Torch.empty.0.forward": {"output": [output]}}
        data["Torch.ones.0.forward"] = {"output": [output | {"Max": 1.0}]}
        Path(folder).mkdir()
        Path(folder, "dump.json").write_text(json.dumps({"data": data}))
    assert [op.verdict for op in adump.diff("a", "b").ops] == ["unchecked", "match"]


def test_ls_finds_msprobes_first_nan(cli):
    first = cli("ls", MSPROBE / "md5", "--nonfinite", "--json").json["first_nonfinite"]
    assert first["name"] == "Torch.div.0.forward"


def test_a_large_file_is_read_a_part_at_a_time():
    blocked = {"format": cann.FRACTAL_NZ, "shape": (256, 256, 16, 16), "original": (4096, 4096)}
    path = write(file_name(), [], [cann.tensor(b"", dtype=1, size=64 << 20, **blocked)])
    os.truncate(path, path.stat().st_size + (64 << 20))
    next(adump.open(path).ops[0].outputs[0].blocks())  # a process's first read sets memory aside
    tracemalloc.start()
    try:
        assert sum(block.size for block in adump.open(path).ops[0].outputs[0].blocks()) == 4096**2
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
