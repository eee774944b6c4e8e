import dataclasses

import numpy as np
import pytest

import adump
from adump import AddressType, ExceptionInfo, OperatorInfoBuilder, TensorType
from tests.support.dumps import write

X = np.ones(2, np.float32)


def test_defaults_and_numbers():
    info = OperatorInfoBuilder("T", "n").task(1, 2, 3).tensor(X, TensorType.INPUT).build()
    assert info.aging
    assert dataclasses.astuple(info.task) == (1, 2, 3, 0xFFFFFFFF)
    assert (info.tensors[0].address_type, info.tensors[0].args_offset) == (0, 0)
    assert [kind.name for kind in sorted(TensorType)] == ["INPUT", "OUTPUT", "WORKSPACE"]
    assert {kind.name: kind for kind in AddressType} == {"TRADITIONAL": 0, "NOTILING": 1, "RAW": 2}
    assert (ExceptionInfo(0, 1, 2).return_code, ExceptionInfo(0, 1, 2).kind) == (0, "AICORE")
    assert ExceptionInfo(0, 1, 2, context_id=0).kind == "FFTS_PLUS"


def test_a_name_given_again_replaces_in_place_and_a_built_record_stays():
    builder = OperatorInfoBuilder("T", "n").additional_info("a", "1").additional_info("b", "2")
    first = builder.device_info("p", 1, 8).device_info("q", 2, 8).build()
    second = builder.additional_info("a", "3").device_info("p", 9, 4).tensor(X, 0).build()
    assert list(second.additional_info.items()) == [("a", "3"), ("b", "2")]
    assert [(d.name, d.address, d.length) for d in second.device_infos] == [
        ("p", 9, 4),
        ("q", 2, 8),
    ]
    assert (first.additional_info["a"], first.device_infos[0].address, first.tensors) == (
        "1",
        1,
        (),
    )
    with pytest.raises(AttributeError):
        first.name = "other"
    with pytest.raises(TypeError):
        first.additional_info["a"] = "other"


def test_every_field_reaches_the_dump():
    builder = (
        OperatorInfoBuilder("T", "n", aging=False)
        .task(device_id=1, task_id=np.uint32(0xFFFFFFFE), stream_id=3, context_id=4)
        .tensor(X, TensorType.WORKSPACE)
        .tensor(X, TensorType.INPUT, name="x", address_type=AddressType.RAW, args_offset=5)
        .tensor(np.float32(2), TensorType.INPUT, axes=())
        .tensor(X * 3, TensorType.OUTPUT, axes=["row"])
        .additional_info("tiling_key", "3")
        .device_info("args before execute", 0xDEAD0000, 64)  # nothing is mapped there
        .precision("tf32")
    )
    op = adump.open(write("a.h5", builder.build())).ops[0]
    assert (op.type, op.name, op.aging, op.precision) == ("T", "n", False, "tf32")
    assert dataclasses.astuple(op.task) == (1, 0xFFFFFFFE, 3, 4)
    assert [(t.name, t.address_type, t.args_offset) for t in op.inputs] == [("x", 2, 5), ("", 0, 0)]
    assert (op.outputs[0].axes, op.workspaces[0].numpy().tolist()) == (("row",), [1, 1])
    assert op.additional_info == {"tiling_key": "3"}
    assert op.device_infos == (adump.DeviceInfo("args before execute", 0xDEAD0000, 64),)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda b: b.task(-1, 0, 0), "device_id is -1"),
        (lambda b: b.task(0, 2**32, 0), "0 to 4294967295"),
        (lambda b: b.task(0, 0, 1.0), "stream_id is 1.0"),
        (lambda b: b.task(0, 0, 0, True), "context_id is True"),
        (lambda b: b.tensor(X, 3), "TensorType.INPUT"),
        (lambda b: b.tensor(X, 0, address_type="raw"), "AddressType.RAW"),
        (lambda b: b.tensor(X, 0, args_offset=-8), "args_offset"),
        (lambda b: b.tensor([1.0], 0), "'list'"),
        (lambda b: b.tensor(np.ones([1] * 33), 0), "at most 32"),
        (lambda b: b.additional_info("block_dim", 8), "block_dim is 8"),
        (lambda b: b.device_info("args", 4096), "length is None"),
        (lambda b: b.device_info("args", b"1234", 5), "0 to 4"),
        (lambda b: OperatorInfoBuilder("T", None), "name is None"),
    ],
)
def test_bad_values_are_named(misuse, words):
    with pytest.raises(adump.AdumpError, match=words) as caught:
        misuse(OperatorInfoBuilder("T", "n"))
    assert caught.value.code == 100000
