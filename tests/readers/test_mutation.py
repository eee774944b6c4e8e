"""A damaged file of any format gives a clear error or a valid read, in bounded memory."""

import contextlib
import random
import shutil
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

import adump
from tests.support import atb, cann

X = np.arange(12, dtype=np.float32).reshape(3, 4)
ROUNDS = 90
MSPROBE = Path(__file__).parent / "fixtures" / "msprobe"


def data_dump():
    image = np.ones((4, 1, 1, 2), np.int8)
    inputs = [cann.laid_out(image, "NC1HWC0", "NCHW", 4), X, cann.tensor(b"a", dtype=29, shape=[8])]
    outputs = [cann.laid_out(image, "FRACTAL_Z", "NCHW", 2, 2, origin=cann.NCHW)]
    return cann.write(f"d/{cann.file_name()}", inputs, outputs, workspaces=[b"w"], attrs={"a": "b"})


def exception_dump():
    inputs = [cann.tensor(b"late", input_type=1), cann.tensor(X.tobytes(), shape=X.shape)]
    return cann.write(f"d/exception_info.7.2.{cann.TIME}", inputs, message="fault")


def overflow_record():
    data_dump()
    return cann.write_record("d", cann.new_record(7, 2, 0, [0, 1, 2, 3, 4, 0x20]))


def text(name, content):
    Path("d", name).write_text(content)
    return Path("d", name)


def mapping():
    cann.write("d/12", [X])
    return text("mapping.csv", f"12,{cann.file_name()}\n")


def msprobe(mode, name):
    if mode == "tensor":
        pytest.importorskip("torch")
    shutil.copytree(MSPROBE / mode, "d", dirs_exist_ok=True)
    for path in Path("d").rglob("*.pt"):
        if path.name != name:
            path.unlink()
    return next(Path("d").rglob(name))


def saved(name, save):
    save(f"d/{name}")
    return Path("d", name)


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = X
        file.create_dataset("group/y", data=X, compression="gzip")


FORMATS = {
    "CANN": data_dump,
    "exception": exception_dump,
    "overflow": overflow_record,
    "mapping.csv": mapping,
    "CANN statistics": lambda: text(cann.file_name() + ".csv", cann.CANN_CSV),
    "MindSpore statistics": lambda: text("statistic.csv", cann.MINDSPORE_CSV),
    "ATB": lambda: atb.write_round("d") / atb.SCALE / "before/intensor0.bin",
    "dump.json": lambda: msprobe("md5", "dump.json"),
    "stack.json": lambda: msprobe("md5", "stack.json"),
    "construct.json": lambda: msprobe("md5", "construct.json"),
    "pt": lambda: msprobe("tensor", "Torch.div.0.forward.input.0.pt"),
    "npy": lambda: saved("a.npy", lambda path: np.save(path, X)),
    "npz": lambda: saved("a.npz", lambda path: np.savez(path, x=X, y=X)),
    "deflated npz": lambda: saved("a.npz", lambda path: np.savez_compressed(path, x=X, y=X)),
    "safetensors": lambda: saved("a.safetensors", lambda path: save_file({"x": X, "y": X}, path)),
    "HDF5": lambda: saved("a.h5", save_hdf5),
}


def mutated(content, chance):
    content, at = bytearray(content), chance.randrange(len(content))
    match chance.randrange(6):
        case 0:
            del content[at:]
        case 1:
            content[at] ^= 1 << chance.randrange(8)
        case 2:
            content[at : at + 4] = b"\xff\xff\xff\x7f"
        case 3:
            content[at:at] = content[chance.randrange(len(content)) :][:9]
        case 4:
            content[at] = chance.choice(b'0189-,"[{\0\n')
        case 5:
            for _ in range(4):
                content[chance.randrange(len(content))] = chance.randrange(256)
    return content


def read_all():
    """How many tensors could be read. Anything but an AdumpError fails the test."""
    count = 0
    with contextlib.suppress(adump.AdumpError), adump.open("d", dtype="float32") as dump:
        for index, op in enumerate(dump.ops):
            assert op.index == index
            for tensor in op.tensors:
                with contextlib.suppress(adump.AdumpError):
                    if tensor.has_data:
                        array = tensor.numpy()
                        assert (array.shape, array.dtype) == (tensor.shape, tensor.dtype)
                    count += 1
    return count


@pytest.mark.parametrize("name", FORMATS)
def test_seeded_mutation(name):
    Path("d").mkdir()
    path = FORMATS[name]()
    original, chance = path.read_bytes(), random.Random(name)
    assert read_all() > 0
    tracemalloc.start()
    try:
        for _ in range(ROUNDS // 3 if name.endswith(("json", "pt")) else ROUNDS):
            path.write_bytes(mutated(original, chance))
            read_all()
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("HDF5", b"\x01\x00\x28\x00", b"\x00\x00\x28\x00"),  # a dataset's shape becomes padding
        ("safetensors", b'"x"', b'"y"'),
        (
            "npz",
            b"\x05\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00",
            b"\x05\x00\x00\x00\x40" + bytes(6),
        ),
    ],
)
def test_no_tensor_is_lost_without_a_word(name, old, new):
    Path("d").mkdir()
    path = FORMATS[name]()
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    dump = adump.open("d")
    assert (len(dump.ops), len(dump.problems)) == (1, 1)
