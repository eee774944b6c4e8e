import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import adump
from adump import AdumpError
from adump.model.records import NO_ID, Task
from adump.storage.files import InputFile
from adump.storage.verify import find_damage
from tests.support import cann
from tests.support.cann import TIME, file_name, tensor, write

X = np.arange(6, dtype=np.float32).reshape(2, 3)
RUN = Path("dump/20261201093000")


def only(path, **options):
    (op,) = adump.open(path, **options).ops
    return op


def test_payloads_follow_in_the_order_inputs_outputs_buffers_workspaces():
    padded = tensor(X, data=X.tobytes() + bytes(8), size=32)
    parts = {"buffers": [b"buffer"], "workspaces": [b"space"], "attrs": {"axis": "1"}}
    op = only(write(file_name("a_b"), [padded, X + 1], [X + 2], name="a/b", **parts))
    assert (op.type, op.name, op.status, op.attrs) == ("Add", "a/b", "ok", {"axis": "1"})
    np.testing.assert_array_equal([t.numpy() for t in op.inputs + op.outputs], [X, X + 1, X + 2])
    assert [(t.name, t.numpy().tobytes()) for t in op.workspaces] == [
        ("", b"space"),
        ("L1 buffer 0", b"buffer"),
    ]


@pytest.mark.parametrize("dtype", cann.DATA_TYPES)
def test_numpys_own_types(dtype):
    array = X.astype(dtype)
    np.testing.assert_array_equal(only(write(file_name(), [array])).inputs[0], array, strict=True)


@pytest.mark.parametrize(
    ("number", "data", "name", "values"),
    [
        (18, "ff01", "int8", [-1, 1]),
        (19, "ffff", "int16", [-1]),
        (20, "feffffff", "int32", [-2]),
        (21, "ff", "uint8", [255]),
        (22, "ffff", "uint16", [65535]),
        (27, "c03f00c0", "bfloat16", [1.5, -2]),
        (29, "a180", "uint8", [1, 0, 1, 0, 0, 0, 0, 1, 1]),
        (32, "003c00c0", "complex32", [1 - 2j]),
        (33, "0800806fef0189", "hifloat8", [1, 0, np.nan, np.inf, -np.inf, 2.0**-22, -1.125]),
        (34, "fc3c", "float8_e5m2", [-np.inf, 1]),
        (35, "7f7e", "float8_e4m3fn", [np.nan, 448]),
        (36, "7f80", "float8_e8m0fnu", [1, 2]),
    ],
)
def test_ascends_types(number, data, name, values):
    entry = tensor(bytes.fromhex(data), dtype=number, shape=(len(values),))
    (found,) = only(write(file_name(), [entry])).inputs
    assert found.dtype_name == name
    wide = np.complex64 if name == "complex32" else np.float64
    np.testing.assert_array_equal(found.numpy().astype(wide), values)
    np.testing.assert_array_equal(found[1:].astype(wide), values[1:])


@pytest.mark.parametrize(
    ("number", "name"), [(13, "STRING"), (28, "INT4"), (39, "FLOAT4_E2M1"), (77, "data type 77")]
)
def test_a_type_that_cannot_be_decoded_keeps_its_bytes(number, name):
    path = write(file_name(), [tensor(b"abcd", dtype=number, shape=(8,))])
    (found,) = only(path, dtype="float16").inputs
    assert (found.dtype_name, found.numpy().tobytes()) == ("bytes", b"abcd")
    assert f"cannot decode {name} [8]" in found.note


def test_scalars_empty_tensors_and_tensors_without_payload():
    absent, inline = tensor(X, data=b"", size=0), tensor(X, data=b"", size=0, inline=X.tobytes())
    op = only(write(file_name(), [np.array(3.0), X[:0], absent, inline]))
    assert (op.inputs[0].numpy().tolist(), op.inputs[1].numpy().shape) == (3.0, (0, 3))
    assert (op.inputs[2].shape, op.inputs[2].has_data, op.damage) == ((2, 3), False, "")
    np.testing.assert_array_equal(op.inputs[3], X)


def test_a_payload_too_small_for_its_shape_is_damage():
    op = only(write(file_name(), [tensor(X, shape=(2**40, 3)), X]))
    assert "24 bytes cannot hold float32 [1099511627776, 3]" in op.damage
    np.testing.assert_array_equal(op.inputs[1], X)


@pytest.mark.parametrize(
    ("name", "task", "status"),
    [
        (f"Add.n.2.7.{TIME}", Task(NO_ID, 2, 7), "ok"),
        (f"Add.n.2.{TIME}", Task(NO_ID, 2, NO_ID), "ok"),
        (f"Add.n.2.7.{TIME}.1.9.3.4", Task(4, 2, 7, 9), "ok"),
        (f"exception_info.7.2.{TIME}", Task(NO_ID, 2, 7), "failed"),
        ("exception_info.7.2.20261201093000123", Task(NO_ID, 2, 7), "failed"),
        ("Add.n.2.20261201093000123", Task(NO_ID, 2, NO_ID), "failed"),
        (f"extra-info/data-dump/3/Add.n.2.{TIME}", Task(3, 2, NO_ID), "failed"),
        (f"Add.n.5.2.7.{TIME}", Task(NO_ID, 2, 7), "ok"),
        (f"Add.n.5.2.7.{TIME}.FFTSPLUS.9.3.4", Task(4, 2, 7, 9), "ok"),
        ("kernel.7.2.1.30.20261201093000123", Task(NO_ID, 2, 7), "failed"),
        (f"exception_info.7.2.1.30.{TIME}", Task(NO_ID, 2, 7), "failed"),
        (f"kernel.custom.{TIME}", None, "failed"),
        ("renamed.bin", None, "ok"),
    ],
)
def test_file_names(name, task, status):
    op = only(write(name, [X]))
    assert (op.task, op.status) == (task, status)
    np.testing.assert_array_equal(op.inputs[0], X)


@pytest.mark.parametrize(
    ("folder", "rank", "device", "step"),
    [
        (RUN / "1/net/4/3", 1, 1, 3),
        (RUN / "1/net/4", 1, 1, 0),
        (RUN / "1/4/3", 1, 1, 3),
        (RUN / "1/net", 1, 1, 0),
        (RUN / "1/3", 1, 1, 3),
        (RUN / "1", 1, 1, 0),
        ("dump/rank_9/20261201093000/1/net/4/3", 9, 1, 3),
        ("dump/rank_9/net/4/3", 9, NO_ID, 3),
        ("dump/1/net/4/3", 1, 1, 3),
        ("dump/worldsize2_global_rank9/20261201093000/1/net/4/3", 9, 1, 3),
        ("dump/worldsize2_global_rank9/net/4/3", 9, NO_ID, 3),
        ("dump/step5/rank9/20261201093000/1/net/4/0", 9, 1, 5),
        ("dump/rank_9/step5/20261201093000/1", 9, 1, 5),
        ("dump/step5/proc77", None, NO_ID, 5),
        ("dump/elsewhere", None, NO_ID, 0),
    ],
)
def test_folders_give_rank_device_and_step(folder, rank, device, step):
    write(Path(folder) / file_name(), [X])
    for op in (only("dump"), only(folder)):
        assert (op.rank, op.task.device_id, op.step) == (rank, device, step)


@pytest.mark.parametrize(("inner", "step"), [("1/net/4/3", 3), ("1/net/4", 5)])
def test_a_step_folder_far_above_counts_only_where_cann_gives_no_step(inner, step):
    write("step5" / RUN / inner / file_name(), [X])
    assert only("step5/dump").step == only(".").step == step


def test_an_outer_folder_merges_no_devices_or_iterations():
    places = [(device, step) for device in (0, 1) for step in (0, 1)]
    for device, step in places:
        path = write(f"rank_3/step5/20261201093000/{device}/net/4/{step}/{file_name()}", [X])
    assert [(op.rank, op.step) for op in adump.open(".").ops] == places
    assert (only(path).rank, only(path).step, adump.open(".").problems) == (1, 1, [])
    shutil.copytree("rank_3/step5", "rank_3/step6")
    assert "both read as step 0 of rank 0" in adump.open(".").problems[0]


def test_an_acl_graph_operator_may_have_a_number_for_a_name():
    op = only(write(f"Add.12.5.2.7.{TIME}", [X], name="12"))
    assert (op.status, op.task, op.additional_info) == (
        "ok",
        Task(NO_ID, 2, 7),
        {"dump_number": "5"},
    )


def test_a_callbacks_header_has_no_version():
    write("dump/kernel.7.2.1.30.20261201093000123", [X], version=None)
    np.save("dump/kernel.input.0.npy", X)
    np.testing.assert_array_equal(only("dump").inputs[0], X)


@pytest.mark.parametrize(("number", "c0"), [(50, 16), (51, 32), (52, 2), (53, 4), (54, 8)])
def test_fractal_nz_with_a_fixed_c0(number, c0):
    matrix = np.arange(17 * 35, dtype=np.int16).reshape(17, 35)
    op = only(write(file_name(), [cann.laid_out(matrix, "FRACTAL_NZ", c0=c0, format=number)]))
    np.testing.assert_array_equal(op.inputs[0], matrix)


def with_a_null_address():
    inputs = [tensor(X, address=64), tensor(X, data=b""), tensor(X + 2, address=128)]
    return write(file_name(), inputs, [tensor(X + 3, address=192)], workspaces=[b"work"])


def test_a_tensor_with_a_null_address_has_no_bytes():
    op = only(with_a_null_address())
    assert (op.damage, op.inputs[1].has_data, op.inputs[1].shape) == ("", False, (2, 3))
    np.testing.assert_array_equal([op.inputs[0], op.inputs[2], op.outputs[0]], [X, X + 2, X + 3])
    assert op.workspaces[0].numpy().tobytes() == b"work"


def test_nothing_after_a_null_address_is_read_from_a_cut_file():
    os.truncate(path := with_a_null_address(), path.stat().st_size - 1)
    op = only(path)
    assert [t.has_data for t in op.tensors] == [True, False, False, False, False]
    assert "cut short" in op.damage


def test_bytes_that_the_header_does_not_list_are_damage():
    op = only(write(file_name(), [X, tensor(X, size=0)]))
    assert "24 bytes follow the tensors that its header lists" in op.damage


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("1.23457E+18,{}", "a spreadsheet has rewritten its numbers, as in '1.23457E+18'"),
        ("1,23457E+18;{}", "a spreadsheet has rewritten"),
        ("1234567890123450000,{}", "may have rounded it"),
        ("1234567890123456789,{0}\n1234567890123456789,X{0}", "several names"),
        ("1234567890123456789,Add.op", "not a name that CANN writes"),
    ],
)
def test_a_mapping_that_lost_a_name_is_reported(rows, words):
    write("dump/1234567890123456789", [X])
    Path("dump/mapping.csv").write_text(rows.format(file_name()))
    dump = adump.open("dump")
    (problem,) = dump.problems
    assert "mapping.csv" in problem
    assert words in problem
    np.testing.assert_array_equal(dump.ops[0].inputs[0], X)


def test_operators_are_ordered_by_device_step_and_time():
    expected = [(rank, step, name) for rank in (2, 10) for step in (2, 10) for name in "za"]
    for rank, step, name in expected:
        write(RUN / f"{rank}/net/1/{step}" / file_name(name, time=int(name == "a")), [X])
    ops = adump.open("dump").ops
    assert [(op.rank, op.step, op.name) for op in ops] == expected
    assert [op.index for op in ops] == list(range(8))


@pytest.mark.parametrize(
    "line",
    ["{},{}\n", "\ufeff{},{}\r\n", "\n\n{};{};\n;;\n", '"{}","{}"\r', "{}\t{}", " {} , {} \n"],
)
def test_mapping_csv_restores_a_long_name(line):
    write("dump/123456", [X], name="long/name")
    Path("dump/mapping.csv").write_bytes(
        line.format(123456, file_name("long", type="Mul")).encode()
    )
    for op in (only("dump"), only("dump/123456")):
        assert (op.type, op.name, op.task.task_id) == ("Mul", "long/name", 2)


def test_a_numbered_file_that_no_mapping_names_is_still_read():
    op = only(write("123456", [X], name="long/name"))
    assert (op.type, op.name) == ("Unknown", "long/name")
    assert "mapping.csv" in op.notes[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "cut short"),
        (b"not a dump at all", "cut short or is not a CANN dump"),
        (struct.pack("<Q", 3) + b"\xff\xff\xff", "is not a CANN dump"),
        (bytes(64), "describes nothing"),
        (b"ZZZZ" + bytes(60), '"nano" container'),
        (cann.encode([tensor(X, shape=(1,) * 33)]), "33 axes, past adump's limit of 32"),
    ],
)
def test_one_bad_file_is_reported_and_the_rest_are_read(content, words):
    write(RUN / "0" / file_name("good"), [X])
    bad = RUN / "0" / file_name("bad", 1)
    bad.write_bytes(content)
    for other in ("kernel.o", "kernel.json", "a.core"):
        (RUN / "0" / other).write_text("{}")
    dump = adump.open("dump")
    assert [op.name for op in dump.ops] == ["good"]
    (problem,) = dump.problems
    assert str(bad) in problem
    assert words in problem
    with pytest.raises(AdumpError, match=words if content else "is empty"):
        adump.open(bad)


def test_a_header_past_the_limit_is_refused_unread():
    path = Path(file_name())
    path.write_bytes(struct.pack("<Q", 65 << 20) + b"\x0a\x032.0")
    os.truncate(path, 66 << 20)
    with pytest.raises(AdumpError, match="limit of 64 MiB"):
        adump.open(path)


def test_a_truncated_file_gives_its_whole_tensors():
    path = write(file_name(), [X], [X + 1, X + 2])
    os.truncate(path, path.stat().st_size - 1)
    op = only(path)
    np.testing.assert_array_equal([op.inputs[0], op.outputs[0]], [X, X + 1])
    with pytest.raises(AdumpError, match="has 23 of its 24 bytes"):
        op.outputs[1].numpy()
    assert "output 1: the file is cut short" in find_damage(adump.open(path))[0]


def test_a_file_that_goes_away_later_is_damage():
    write(f"dump/{file_name()}", [X])
    dump = adump.open("dump")
    shutil.rmtree("dump")
    assert "cannot read" in dump.ops[0].damage


def test_listing_reads_no_payload_and_keeps_no_file_open(monkeypatch):
    for task in range(200):
        path = write(RUN / "0" / file_name(f"op{task:03}", task + 1), [np.zeros(100)])
    payload_start, ends, read = path.stat().st_size - 800, [], InputFile.read
    monkeypatch.setattr(InputFile, "read", lambda *a: ends.append(a[1] + a[2]) or read(*a))
    monkeypatch.delattr(InputFile, "read_array")
    before = len(list(Path("/dev/fd").iterdir()))
    ops = list(adump.open("dump").ops)
    assert (len(ops), max(ends)) == (200, payload_start)
    assert len(list(Path("/dev/fd").iterdir())) <= before


@pytest.fixture
def crash():
    """An exception dump made from kernel arguments, whose first input has no shape."""
    inputs = [tensor(b"late", input_type=1), tensor(X.tobytes(), shape=(2, 3))]
    outputs = [tensor(X.astype("float16").tobytes())]
    path = f"extra-info/data-dump/1/exception_info.7.2.{TIME}"
    return write(path, inputs, outputs, workspaces=[b"work"], message="aicore error: MTE fault\n")


def test_an_exception_dump_is_a_failed_operator(crash):
    op = only("extra-info")
    assert (op.status, op.exception.message) == ("failed", "aicore error: MTE fault")
    assert op.exception.task == op.task == Task(1, 2, 7)
    assert [t.numpy().tobytes() for t in op.inputs] == [b"late", X.tobytes()]
    assert op.workspaces[0].numpy().tobytes() == b"work"
    assert "--dtype output0=" in op.outputs[0].note


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "input1=float32,output0=fp16", "shape": "output0=2,3"},
        {"dtype": "float32,output0=float16", "shape": "input0=1,output0=-1x3"},
        {"dtype": {"input1": np.float32, "output0": "float16"}, "shape": {"output0": (2, 3)}},
    ],
)
def test_an_exception_dump_takes_overrides(crash, options):
    op = only(crash, **options)
    np.testing.assert_array_equal(op.inputs[1], X, strict=True)
    np.testing.assert_array_equal(op.outputs[0], X.astype("float16"), strict=True)
    assert op.workspaces[0].dtype_name == "bytes"


def test_overrides_that_do_not_fit_are_named(crash):
    with pytest.raises(AdumpError, match=r"output0: its 12 bytes cannot hold float16 \[9, 9\]"):
        adump.open(crash, dtype="float16", shape="output0=9x9")
    with pytest.raises(AdumpError, match=r"input 1: its 24 bytes cannot hold float64 \[2, 3\]"):
        adump.open(crash, dtype="input1=float64")
    assert "no tensor called input7" in only(crash, dtype="input7=int8").notes[-1]


def test_overrides_leave_a_data_dump_alone():
    op = only(write(file_name(), [X]), dtype="int8,input0=int16", shape="6,input0=3x2")
    np.testing.assert_array_equal(op.inputs[0], X, strict=True)


def describe_kernel(name, inputs, outputs=()):
    def listed(entry):
        return (
            {"index": entry[0], "dtype": entry[1]}
            if isinstance(entry, tuple)
            else entry and [*map(listed, entry)]
        )

    about = {"supportInfo": {"inputs": listed(inputs), "outputs": listed(list(outputs))}}
    Path(f"extra-info/data-dump/1/{name}.json").write_text(json.dumps(about))


def test_the_kernels_json_gives_dtypes(crash):
    describe_kernel("add", [(0, "int32"), None, [(2, "float")]], [(0, "float16")])
    for op in (only("extra-info"), only(crash)):
        assert [t.signature for t in op.tensors[:3]] == [
            "int32 [1]",
            "float32 [2, 3]",
            "float16 [6]",
        ]
        np.testing.assert_array_equal(op.inputs[1], X)
    assert only(crash, dtype="input0=uint8").inputs[0].signature == "uint8 [4]"
    assert not adump.open("extra-info").left_out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [((1, 3), ["int32", "float32"]), ((0, 0), ["bytes", "bytes"])],
)
def test_a_null_argument_shifts_no_dtype(crash, arguments, expected):
    inputs = [tensor(X.tobytes(), input_type=2, arg_index=at) for at in arguments]
    write(crash, [*inputs, tensor(b"tile", input_type=7, arg_index=9)])
    describe_kernel("add", [(0, "int32"), (1, "int8"), (2, "float32")])
    assert [t.dtype_name for t in only(crash).inputs] == [*expected, "bytes"]


def test_only_its_own_kernels_json_counts_and_only_where_it_fits(crash):
    describe_kernel("add", [(0, "int32"), (1, "float16")])
    describe_kernel("add_v2", [(0, "uint32"), (1, "float32")])
    assert only(crash).inputs[0].dtype_name == "bytes"
    assert "add.json or add_v2.json" in only(crash).notes[0]
    for kernel, expected in (("add", ["int32", "bytes"]), ("add_v2", ["uint32", "float32"])):
        crash = crash.rename(crash.with_name(f"{kernel}.7.2.0.1.{TIME}"))
        assert [t.dtype_name for t in only(crash).inputs] == expected


@pytest.mark.parametrize(
    ("kernel", "dtype"), [("add_3_mix_aic", "int32"), ("gather", "bytes"), ("add_v2", "bytes")]
)
def test_another_kernels_json_is_not_used(crash, kernel, dtype):
    describe_kernel("add", [(0, "int32")])
    write(crash, [tensor(b"late")], message=f"add failed: fault kernel_name={kernel}, id=2")
    assert only(crash).inputs[0].dtype_name == dtype
    callback = write(crash.with_name(f"{kernel}.7.2.0.1.{TIME}"), [tensor(b"late")])
    assert only(callback).inputs[0].dtype_name == dtype
