import os
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import adump
from adump import AdumpError
from adump.storage.verify import find_damage
from tests.support import cann

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "plain": X,
    "scalar": np.array(3, np.int64),
    "empty": X[:0],
    "flags": X > 5,
    "complex": X.astype(np.complex64) * 1j,
}
ODD = {"fortran": np.asfortranarray(X), "big": X.astype(">f8")}


def save_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            file.create_dataset(key, data=array, **(options if array.ndim and array.size else {}))


def save_npy_folder(path, arrays):
    Path(path).mkdir()
    for key, array in arrays.items():
        np.save(f"{path}/{key}.npy", array)


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: save_file(arrays, path, {"by": "a test"}),
    "a.h5": save_hdf5,
    "packed.h5": lambda path, arrays: save_hdf5(path, arrays, compression="gzip"),
    "folder": save_npy_folder,
}


def outputs(path, **options):
    return {op.name: op.outputs[0] for op in adump.open(path, **options).ops}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_is_known_by_its_content(name):
    arrays = ARRAYS if name == "a.safetensors" else ARRAYS | ODD
    WRITERS[name](name, arrays)
    found = outputs(Path(name).rename("misnamed.bin"), dtype="int8", shape="7")
    assert found.keys() == arrays.keys()
    for key, array in arrays.items():
        assert (found[key].dtype_name, found[key].shape) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(found[key], array)
        if array.shape == X.shape:
            np.testing.assert_array_equal(found[key][1, 1:, 2:], array[1, 1:, 2:])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("name", ["a.npz", "a.h5", "folder"])
def test_bfloat16_saved_as_opaque_bytes_takes_a_dtype(name, order):
    array = X.astype(ml_dtypes.bfloat16, order=order)
    WRITERS[name](name, {"x": array})
    raw = outputs(name)["x"]
    assert (raw.signature, raw.numpy().tobytes()) == ("bytes [2, 3, 4, 2]", array.tobytes())
    assert "--dtype" in raw.note
    np.testing.assert_array_equal(outputs(name, dtype="bf16")["x"], array, strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_safetensors_narrow_floats(dtype):
    array = X.astype(getattr(ml_dtypes, dtype))
    save_file({"x": array}, "a.safetensors")
    np.testing.assert_array_equal(outputs("a.safetensors")["x"], array, strict=True)


def test_a_truncated_safetensors_file_gives_its_whole_tensors():
    save_file({"a": X, "b": X}, "a.safetensors")
    os.truncate("a.safetensors", Path("a.safetensors").stat().st_size - 1)
    dump = adump.open("a.safetensors")
    np.testing.assert_array_equal(dump.op("a").outputs[0], X)
    assert "b lies past the end" in dump.problems[0]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_members_checksum_is_checked(save):
    array = np.random.default_rng(0).random(1 << 14)
    save("a.npz", x=array)
    content = bytearray(Path("a.npz").read_bytes())
    content[-9000] ^= 1
    Path("a.npz").write_bytes(content)
    (damage,) = find_damage(adump.open("a.npz"))
    assert "x.npy is not intact" in damage


def test_a_large_compressed_member_is_read_in_any_order():
    array = np.arange(3 << 20, dtype=np.int16)
    np.savez_compressed("a.npz", x=array)
    with adump.open("a.npz") as dump:
        (tensor,) = dump.ops[0].outputs
        for part in (slice(-5, None), slice(7, 99)):
            np.testing.assert_array_equal(tensor[part], array[part])


@pytest.mark.parametrize(("order", "dtype"), [("C", "<i4"), ("F", ">i4")])
def test_tiles_of_an_array(order, dtype):
    array = np.arange(9 * 40 * 300).reshape(9, 40, 300).astype(dtype, order=order)
    np.save("a.npy", array)
    tensor, random = outputs("a.npy")["a"], np.random.default_rng(0)
    for _ in range(100):
        box = tuple(slice(*sorted(random.choice(n + 1, 2))) for n in array.shape)
        np.testing.assert_array_equal(tensor[box], array[box], strict=True)
    os.truncate("a.npy", 9000)
    with pytest.raises(AdumpError, match="cut short"):
        tensor[-2:, :, -2:]


def test_objects_and_text_are_not_loaded():
    np.savez("a.npz", x=X, objects=np.array([{}]), text=np.array("words"))
    found = outputs("a.npz")
    assert [tensor.has_data for tensor in found.values()] == [True, False, False]
    np.save("a.npy", np.array([{}]))
    with pytest.raises(AdumpError, match="pickled objects"):
        adump.open("a.npy")


def test_an_array_cannot_claim_more_than_its_file_holds():
    with Path("a.npy").open("wb") as file:
        about = {"descr": "<f8", "fortran_order": False, "shape": (1 << 40,)}
        np.lib.format.write_array_header_1_0(file, about)
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", (1 << 40,), "f8", chunks=(8,))
    for name, words in (("a.npy", "cut short"), ("a.npz", "cut short"), ("a.h5", "claims")):
        with pytest.raises(AdumpError, match=words):
            adump.open(name)


def test_hdf5_never_leads_to_another_file():
    save_hdf5("other.h5", {"x": X})
    X.tofile("other.bin")
    with h5py.File("a.h5", "w") as file:
        file["group/own"] = X
        file["group/loop"] = file["group"]
        file["link"] = h5py.ExternalLink("other.h5", "x")
        file["soft"] = h5py.SoftLink("/link")
        file.create_dataset("stored", X.shape, X.dtype, external="other.bin")
        virtual = h5py.VirtualLayout(X.shape, X.dtype)
        virtual[:] = h5py.VirtualSource("other.h5", "x", X.shape)
        file.create_virtual_dataset("virtual", virtual)
    found = {name: tensor.has_data for name, tensor in outputs("a.h5").items()}
    assert found == {"group/own": True, "link": False, "stored": False, "virtual": False}


@pytest.mark.parametrize(
    ("dtype", "shape", "expected"),
    [
        ("float32", None, (24,)),
        ("FP32", "2,3,4", (2, 3, 4)),
        (np.float32, (6, -1), (6, 4)),
        (np.dtype("f4"), 24, (24,)),
        ("torch.float32", "[2, 12]", (2, 12)),
        ("other=int8,out=float32", "4x6", (4, 6)),
    ],
)
def test_a_raw_file(dtype, shape, expected):
    X.tofile("out.bin")
    found = outputs("out.bin", dtype=dtype, shape=shape)["out"]
    np.testing.assert_array_equal(found, X.reshape(expected), strict=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "give their type with --dtype"),
        ({"dtype": "complex128"}, "no whole number of complex128"),
        ({"dtype": "float32", "shape": "2,2"}, r"6 float32 values, which do not make the shape \["),
        ({"dtype": "float32", "shape": "4,-1"}, "do not make the shape"),
        ({"dtype": "flaot16"}, "Did you mean 'float16'"),
        ({"dtype": "float"}, "must be a name such as float16"),
        ({"dtype": np.dtype(">f4")}, "little-endian"),
        ({"shape": "2;3"}, "shape is '2;3'"),
        ({"shape": (-1, -1)}, "shape is"),
        ({"axes": "NCWH"}, "axes is 'NCWH'"),
    ],
)
def test_bad_options_are_named(options, words):
    X[0, :2, :3].tofile("out.bin")
    with pytest.raises(AdumpError, match=words):
        adump.open("out.bin", **options)


def test_raw_data_may_start_like_a_nano_container():
    Path("out.bin").write_bytes(b"ZZZZ")
    assert outputs("out.bin", dtype="uint8")["out"].numpy().tolist() == [90] * 4
    with pytest.raises(AdumpError, match="nano"):
        adump.open("out.bin")


def test_a_folder_of_every_kind():
    save_npy_folder("golden", {"x10": X, "x2": X})
    Path("golden/deep").mkdir()
    np.savez("golden/deep/case.npz", y=X)
    X.tofile("golden/z.bin")
    Path("golden/README.md").write_text("The IO of each data type.")
    Path("golden/bad.npy").write_text("junk")
    np.save("outside.npy", X)
    Path("golden/link.npy").symlink_to("../outside.npy")
    Path("golden/latest").symlink_to("deep")
    os.mkfifo("golden/pipe.npy")
    dump = adump.open("golden", dtype="float32")
    assert [op.name for op in dump.ops] == ["x2", "x10", "z", "deep/case/y"]
    assert [problem.split()[0] for problem in dump.problems] == [
        "golden/link.npy",
        "golden/bad.npy",
    ]
    assert "--dtype" in adump.open("golden").problems[-1]


def test_msaccucmps_reference_names_group_into_operators():
    files = [("b.x", 1), ("b.x", 0), ("a", 2), ("b.x", 0)]
    arrays = {f"{name}.{slot}.{cann.TIME + at}": X + at for at, (name, slot) in enumerate(files)}
    save_npy_folder("golden", arrays)
    found = [
        (op.name, [(t.index, t[0, 0, 0]) for t in op.outputs]) for op in adump.open("golden").ops
    ]
    assert found == [("b.x", [(0, 1), (1, 0)]), ("a", [(2, 2)]), ("b.x", [(0, 3)])]


def test_the_options_reopen_the_same_dump():
    X.tofile("out.bin")
    dump = adump.open("out.bin", dtype="int16", shape="2x-1")
    assert adump.open(dump.path, **dump.options).ops[0].outputs[0].signature == "int16 [2, 24]"


def test_what_is_no_dump_is_refused():
    Path("nothing").mkdir()
    Path("empty.npy").touch()
    with adump.capture("run.h5"):
        adump.record("Negate")(lambda x: -x)(X)
    with Path("run.h5").open("r+b") as file:
        file.write(bytes(4096))
    for name, words in (
        ("nothing", "holds no dump"),
        ("missing", "does not exist"),
        ("empty.npy", "is empty"),
        ("run.h5", "adump file with a damaged header"),
    ):
        with pytest.raises(AdumpError, match=words):
            adump.open(name)


def test_opening_an_adump_file_imports_no_other_readers_library():
    with adump.capture("run.h5"):
        adump.record("Negate")(lambda x: -x)(X)
    script = "import adump, sys; adump.open('run.h5'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"google.protobuf", "h5py", "torch", "pandas", "safetensors"}.intersection(modules)
