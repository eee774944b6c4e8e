import re
import shutil
import subprocess
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest

import adump
from adump.model.values import Opaque
from adump.storage import blobs
from tests.support.dumps import ROOT, info, normal, write

NUMPY = [np.dtype(code) for code in "?bBhHiIlLefdgFDG"]
EXTRA = [
    np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if re.match(r"b?float\d|u?int\d|b?complex32", name)
]
BASE = np.arange(600_000, dtype=np.float32).reshape(60, 100, 100)
ARRANGEMENTS = {
    "0-d": np.array(2.5),
    "empty": np.empty((3, 0, 2), np.float16),
    "fortran": np.asfortranarray(BASE),
    "permuted": BASE.transpose(1, 2, 0),
    "broadcast": np.broadcast_to(BASE[0, :, :1], (7, 100, 50)),
    "reversed": BASE[::-1, :, ::-1],
    "gapped": BASE[3:9:2, ::7, 1::3].T,
    "big-endian": BASE.astype(">f8"),
    "big-endian complex": np.array([1 + 2j], ">c8"),
    "windows": np.lib.stride_tricks.sliding_window_view(BASE[0, 0], 5),
    "rank 32": np.ones([1] * 31 + [40_000], np.int32),
}


def random_bits(dtype, count):
    bits = np.random.default_rng(0).integers(0, 256, count * dtype.itemsize, np.uint8)
    return (bits & 1 if dtype.kind == "b" else bits).view(dtype)


def documented_reader():
    page = (ROOT / "docs/format.md").read_text()
    code = next(b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "def read_tensor" in b)
    scope = {}
    exec(code, scope)
    return scope["read_tensor"]


@pytest.mark.parametrize("dtype", NUMPY + EXTRA, ids=str)
def test_every_bit_of_every_dtype(dtype):
    arrays = [random_bits(dtype, count) for count in (300, 140_000)]
    write("a.h5", info(inputs=arrays))
    with adump.open("a.h5") as dump, h5py.File("a.h5") as file:
        for row, (tensor, array) in enumerate(zip(dump.ops[0].inputs, arrays, strict=True)):
            assert tensor.dtype == tensor.numpy().dtype == dtype
            assert tensor.numpy().tobytes() == array.tobytes()
            assert documented_reader()(file, row).tobytes() == array.tobytes()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_every_arrangement(name, compress, cli):
    array = ARRANGEMENTS[name]
    write("a.h5", info(inputs=[array]))
    assert cli("convert", "a.h5", "-o", "b.h5", *["--compress"] * compress).code == 0
    for path in ("a.h5", "b.h5"):
        with adump.open(path) as dump, h5py.File(path) as file:
            for found in (dump.ops[0].inputs[0].numpy(), documented_reader()(file, 0)):
                assert (found.shape, found.dtype) == (array.shape, array.dtype)
                assert found.tobytes() == array.tobytes()
    assert cli("verify", "b.h5").code == 0


def test_a_tensor_of_many_chunks(cli):
    array = np.arange(5_000_001, dtype=np.int32)
    write("a.h5", info(inputs=[array, array[::-1]]))
    first, second = adump.open("a.h5").ops[0].inputs
    assert np.array_equal(first, array)
    assert np.array_equal(second, array[::-1])
    assert (first.after, second.after, cli("verify", "a.h5").code) == (None, None, 0)


def test_compression_shrinks_the_file(cli):
    write("a.h5", info(inputs=[BASE]))
    cli("convert", "a.h5", "-o", "b.h5", "--compress")
    assert Path("b.h5").stat().st_size < Path("a.h5").stat().st_size / 10


@pytest.mark.parametrize("name", ["fortran", "permuted", "reversed"])
@pytest.mark.parametrize("key", [np.s_[5], np.s_[:, -1], np.s_[..., 3:50:7], np.s_[9:2:-2, 4, 5:5]])
def test_slices(name, key):
    write("a.h5", info(inputs=[ARRANGEMENTS[name]]))
    assert np.array_equal(adump.open("a.h5").ops[0].inputs[0][key], ARRANGEMENTS[name][key])


@pytest.mark.parametrize(
    "text", ["", "a/b\0c", "层/🙂", "\ud800 lone", "x" * 70_000, "..", "\x1b[2J\n"]
)
def test_any_text(text):
    builder = adump.OperatorInfoBuilder(text, text).additional_info(text, text).attr(text, text)
    write("a.h5", info("other"), builder.tensor(np.ones(1), 0, name=text).build())
    op = adump.open("a.h5").op(text)
    assert (op.index, op.type, op.name, op.inputs[0].name) == (1, text, text, text)
    assert op.additional_info == op.attrs == {text: text}


def test_arguments_keep_their_types():
    attrs = {
        "plain": [None, True, 1, 2.0, "s"],
        "odd": (float("inf"), -(2**200), 1 + 2j, b"\xff", slice(1, None, 2)),
        "keys": {1: "a", (2, 3): {"$float": "nan"}},
    }
    write("a.h5", info(**attrs, scalar=np.float32(0.5), dtype=np.dtype("f2"), nan=float("nan")))
    found = adump.open("a.h5").ops[0].attrs
    assert np.isnan(found.pop("nan"))
    assert repr(found) == repr({**attrs, "scalar": 0.5, "dtype": "float16"})


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}])
def test_nesting_limit(wrap):
    value = 1
    for _ in range(64):
        value = wrap(value)
    write("a.h5", info(fits=value, deep=wrap(value)))
    op = adump.open("a.h5").ops[0]
    assert op.attrs == {"fits": value, "deep": Opaque("nested more than 64 deep")}


def test_equal_bytes_are_stored_once():
    small = normal(0, 20_000)
    write("a.h5", *[info(inputs=[BASE, BASE.copy().T, small], outputs=[BASE.ravel()])] * 20)
    assert Path("a.h5").stat().st_size < BASE.nbytes + small.nbytes + 150_000


def test_tensors_that_open_alike_stay_apart():
    other = BASE.copy()
    other[-1, -1, -1] = 0
    write("a.h5", info(inputs=[BASE, other]))
    assert [t.numpy()[-1, -1, -1] for t in adump.open("a.h5").ops[0].inputs] == [599_999, 0]


def test_a_forgotten_digest_is_stored_again(monkeypatch):
    monkeypatch.setattr(blobs, "_GENERATION", 4)
    write("a.h5", *(info(inputs=[np.full(3, n % 20)]) for n in range(40)))
    assert [op.inputs[0].numpy()[0] for op in adump.open("a.h5").ops] == [*range(20)] * 2


def test_a_broadcast_is_not_expanded():
    write("a.h5", info(inputs=[np.broadcast_to(np.float32(3), (60_000, 60_000))]))
    assert Path("a.h5").stat().st_size < 50_000
    assert adump.open("a.h5").ops[0].inputs[0][-1, -1] == 3


def test_a_large_tensor_is_an_ordinary_dataset():
    write("a.h5", info("conv", [BASE], op_type="Conv"))
    with h5py.File("a.h5") as file:
        assert file["operators"][0][["type", "name", "status"]].item() == (b"Conv", b"conv", b"ok")
        assert np.array_equal(file["data"][file["tensors"][0]["digest"]], BASE)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="HDF5's tools are not installed")
def test_hdf5_tools_read_it(cli):
    arrays = [random_bits(dtype, 140_000 // dtype.itemsize + 1) for dtype in NUMPY + EXTRA[:3]]
    write("a.h5", info("visible", arrays))
    cli("convert", "a.h5", "-o", "b.h5", "--compress")
    for path in ("a.h5", "b.h5"):
        done = subprocess.run(["h5dump", path], capture_output=True, check=True)
        assert b'"visible"' in done.stdout
        assert not done.stderr


def test_a_dump_inside_a_dump_is_only_data():
    write("inner.h5", info("inner"))
    write("a.h5", info("outer", [np.fromfile("inner.h5", np.uint8)]))
    assert [op.name for op in adump.open("a.h5").ops] == ["outer"]


def test_frames():
    write("a.h5", info("a", [np.array([1.0, np.nan, 3.0])], [np.int8([5])], "T"))
    with adump.open("a.h5") as dump:
        frame = dump.to_frame(statistics=True)
        assert dump.ops_frame()[["name", "status"]].values.tolist() == [["a", "ok"]]
    columns = ["op", "role", "dtype", "shape", "mean", "nan"]
    assert frame[columns].values.tolist() == [
        [0, "input", "float64", (3,), 2.0, 1],
        [0, "output", "int8", (1,), 5.0, 0],
    ]


def test_reading_after_closing_is_a_clear_error():
    with adump.open(write("a.h5", info(inputs=[BASE]))) as dump:
        tensor = dump.ops[0].inputs[0]
    with pytest.raises(adump.AdumpError, match="is closed"):
        tensor.numpy()
