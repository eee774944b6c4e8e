import contextlib
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import adump
from adump.storage.records import Begin, TensorRecord
from adump.storage.verify import find_damage
from adump.storage.writer import Writer
from tests.support.dumps import flip, info, normal, put, write

ARRAYS = [normal(n, size) for n, size in enumerate([300, 3000, 2000, 300_000, 10, 3000])]


@pytest.fixture
def files():
    """One dump, both closed and as a crash would have left it."""
    with adump.capture("closed.h5") as recorder:
        for index, array in enumerate(ARRAYS):
            put(recorder, f"op{index}", [array], [-array])
        shutil.copy("closed.h5", "open.h5")


def whole_operators(path):
    """Count them, and fail on any value that is not the one recorded."""
    count = 0
    with adump.open(path, salvage=True) as dump:
        for op in dump.ops:
            read = 0
            for sign, tensors in ((1, op.inputs), (-1, op.outputs)):
                for tensor in tensors:
                    with contextlib.suppress(adump.AdumpError):
                        assert np.array_equal(tensor.numpy(), sign * ARRAYS[op.index])
                        read += 1
            count += read == 2 and op.name == f"op{op.index}"
        return count, find_damage(dump)


@pytest.mark.parametrize("path", ["closed.h5", "open.h5"])
def test_a_flipped_byte_is_found_and_costs_one_operator_at_most(files, path):
    content = np.fromfile(path, np.uint8)
    used = np.flatnonzero(content)
    rng = np.random.default_rng(0)
    texts = [at for word in (b'"record"', b"\xadREC") for at in find_all(content.tobytes(), word)]
    places = [*rng.choice(used[used < 40_000], 120), *rng.choice(used[-3000:], 60), *texts]
    for at in [*places, *rng.choice(used, 10), *(at + 5 for at in texts)]:
        flip(path, at)
        count, damage = whole_operators(path)
        assert count >= len(ARRAYS) - 1, at
        # An unclosed file has bytes that nothing reads, and a last record that may be torn.
        last = at > max(texts) - 12_100
        assert damage or (path == "open.h5" and (count == len(ARRAYS) or last)), at
        flip(path, at)


def find_all(content, word):
    return [
        at for at in range(len(content) - 100_000, len(content)) if content.startswith(word, at)
    ] + [at for at in range(100_000) if content.startswith(word, at)]


def test_verify_names_the_tensor_and_the_rest_stays_readable(files, cli):
    flip("closed.h5", Path("closed.h5").read_bytes().index(ARRAYS[3][-8:].tobytes()))
    outcome = cli("verify", "closed.h5")
    assert outcome.code == 1
    assert "op 3 (op3): input 0 is damaged" in outcome.out
    tensor = adump.open("closed.h5").ops[3].inputs[0]
    assert np.array_equal(tensor[:1000], ARRAYS[3][:1000])
    with pytest.raises(adump.AdumpError, match="input 0 of op 3 is damaged"):
        tensor[-1]
    assert "damaged" in cli("show", "closed.h5", 3).out
    result = adump.diff("closed.h5", references={"Op": np.negative})
    assert (result.exit_code, result.counts["match"]) == (1, 5)
    assert "lost" in cli("recover", "closed.h5", "-o", "saved.h5").out
    assert whole_operators("saved.h5") == (5, [])
    assert not adump.diff("saved.h5", references={"Op": np.negative}).passed


def test_verify_names_a_record(files, cli):
    flip("closed.h5", Path("closed.h5").read_bytes().index(b'"name":"op1"'))
    assert "op 1 (op1): its begin record is damaged" in cli("verify", "closed.h5").out
    assert cli("diff", "closed.h5", "closed.h5").code == 1


@pytest.mark.parametrize("path", ["closed.h5", "open.h5"])
def test_truncation_keeps_what_is_left(files, path):
    content, counts = Path(path).read_bytes(), []
    for size in np.geomspace(4096, len(content) - 1, 40).astype(int):
        Path("cut.h5").write_bytes(content[:size])
        count, damage = whole_operators("cut.h5")
        assert damage
        counts.append(count)
    assert counts == sorted(counts)
    assert {0, 3, 6} <= set(counts)


def test_a_truncated_file_is_refused_and_can_be_recovered(files, cli):
    Path("cut.h5").write_bytes(Path("closed.h5").read_bytes()[:1_000_000])
    assert "adump recover" in cli("ls", "cut.h5").err
    assert cli("verify", "cut.h5").code == 1
    assert cli("recover", "cut.h5", "-o", "saved.h5").code == 0
    assert whole_operators("saved.h5") == (
        4,
        [],
    )  # all but the large one, and the one logged after it


@pytest.mark.parametrize("command", [["ls"], ["show", "0"], ["diff"], ["convert", "-o", "x.h5"]])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (None, "does not exist"),
        (lambda content: b"", "empty"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: content[:30], "truncated"),
        (lambda content: b"%PDF-1.7" + bytes(range(256)), "is not"),
        (lambda content: content.replace(b"adump 1 ", b"adump 2 "), "upgrade adump"),
    ],
)
def test_an_unreadable_file_gets_one_line(cli, command, change, cause):
    if change:
        Path("bad.h5").write_bytes(change(write("a.h5", info()).read_bytes()))
    outcome = cli(command[0], "bad.h5", *command[1:])
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "bad.h5" in outcome.err
    assert cause in outcome.err


@pytest.mark.parametrize(
    "fields",
    [
        {"shape": (2**40, 2**10)},
        {"shape": (2**60, 0, 2**60)},
        {"shape": (1,) * 33},
        {"shape": (2**20, 2**20), "strides": (0, 0)},
        {"shape": (4,), "strides": (2**30,)},
        {"shape": (4,), "strides": (1, 1)},
        {"shape": (2**33,), "compressed": True},
        {"shape": (4,), "compressed": True},
        {"shape": (4,), "dtype": "object"},
        {"shape": (4,), "attrs": {"a": {"$tensor": "x"}}},
    ],
    ids=str,
)
def test_a_record_that_lies_is_damage(cli, fields):
    writer = Writer(Path("a.h5"))
    record = TensorRecord(
        **{"role": adump.TensorType.INPUT, "slot": 0, "dtype": "float32", "address": 0, **fields}
    )
    writer.append(Begin(0, "Op", "op", [record]))
    writer.close()
    assert cli("verify", "a.h5").code == 1
    assert cli("diff", "a.h5", "a.h5").code in (1, 2)
    assert cli("show", "a.h5", 0).code in (0, 2)


def test_links_and_hdf5_edits_change_nothing_that_is_read(files, cli):
    write("other.h5", info(inputs=[np.zeros(300_000, np.float32)]))
    with h5py.File("closed.h5", "r+") as file:
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    assert whole_operators("closed.h5") == (
        6,
        ["HDF5's own structure has changed since the dump was closed"],
    )
