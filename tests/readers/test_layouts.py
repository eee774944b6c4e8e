import math
from pathlib import Path

import numpy as np
import pytest

import adump
from adump import Layout, OperatorInfoBuilder, TensorType
from adump.readers import layouts
from adump.storage.copy import write_copy
from tests.support import cann

CASES = [
    ("NC1HWC0", "NCHW", (2, 37, 3, 5), 1),
    ("NC1HWC0", "NHWC", (2, 3, 5, 37), 1),
    ("NC1HWC0", "C", (37,), 1),
    ("NDC1HWC0", "NCDHW", (2, 35, 4, 3, 5), 1),
    ("NDC1HWC0", "NDHWC", (2, 4, 3, 5, 35), 1),
    ("FRACTAL_NZ", "", (35, 70), 1),
    ("FRACTAL_NZ", "", (2, 3, 17, 33), 1),
    ("FRACTAL_NZ", "", (41,), 1),
    ("FRACTAL_Z", "NCHW", (20, 35, 3, 2), 1),
    ("FRACTAL_Z", "HWCN", (3, 2, 35, 20), 1),
    ("FRACTAL_Z", "NHWC", (50, 3, 2, 35), 1),
    ("FRACTAL_Z_3D", "NCDHW", (20, 35, 2, 3, 2), 1),
    ("FRACTAL_Z_3D", "DHWCN", (2, 3, 2, 35, 20), 1),
    ("C1HWNCoC0", "HWCN", (3, 2, 35, 4), 1),
    ("FRACTAL_Z", "NCHW", (40, 1, 3, 3), 40),
    ("FRACTAL_Z", "NCHW", (36, 5, 2, 3), 6),
    ("FRACTAL_Z", "HWCN", (2, 3, 8, 56), 7),
    ("FRACTAL_Z", "NCHW", (64, 32, 1, 2), 2),
]


def counting(shape, dtype="int32"):
    return (100 + np.arange(math.prod(shape))).astype(dtype).reshape(shape)


def read(entry, **options):
    path = cann.write(cann.file_name(task=len(list(Path().iterdir()))), [], [entry])
    return adump.open(path, **options).ops[0].outputs[0]


@pytest.mark.parametrize("c0", [8, 16, 32])
@pytest.mark.parametrize(("layout", "axes", "shape", "groups"), CASES)
def test_every_element_is_where_the_formula_puts_it(layout, axes, shape, groups, c0, monkeypatch):
    array = counting(shape)
    entry = cann.laid_out(array, layout, axes, c0, groups)
    tensor = read(entry, axes=axes if len(axes) > 3 else None)
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    assert tensor.stored.numpy().tobytes() == entry["data"]
    assert tensor.layout == Layout(layout, shape, axes, groups)
    monkeypatch.setattr(layouts, "_PART_BYTES", 1 << 14)
    tensor = read(entry, axes=axes if len(axes) > 3 else None)
    random = np.random.default_rng(0)
    for held in (0, 20_000, 50_000) * 2:
        monkeypatch.setattr(layouts, "_HELD_BYTES", held)
        box = tuple(slice(*sorted(random.choice(n + 1, 2, replace=False))) for n in shape)
        np.testing.assert_array_equal(tensor[box], array[box], strict=True)


@pytest.mark.parametrize("dtype", ["int8", "float16", "complex64", "complex128"])
@pytest.mark.parametrize(("layout", "axes", "shape", "groups"), [CASES[0], CASES[5]])
def test_elements_of_every_width(layout, axes, shape, groups, dtype):
    array = counting(shape, dtype)
    np.testing.assert_array_equal(read(cann.laid_out(array, layout, axes)), array, strict=True)


def test_hifloat8_is_decoded_inside_a_layout():
    codes = np.array([[0x08, 0x6F, 0x00]], np.uint8)
    assert read(cann.laid_out(codes, "FRACTAL_NZ", c0=32, dtype=33)).numpy().tolist() == [
        [1.0, np.inf, 0.0]
    ]


def test_groups_may_be_in_the_upper_bits_of_the_format():
    array = counting((36, 5, 2, 3))
    entry = cann.laid_out(array, "FRACTAL_Z", "NCHW", groups=6) | {
        "groups": 0,
        "format": 6 << 8 | 4,
    }
    np.testing.assert_array_equal(read(entry), array)


def test_the_order_of_axes_is_inferred_when_only_one_fits():
    tensor = read(cann.laid_out(counting((3, 2, 35, 20)), "FRACTAL_Z", "HWCN"), axes="NCHW")
    assert (tensor.layout.axes, tensor.note) == ("HWCN", "")


def test_an_ambiguous_order_is_named_and_can_be_overridden():
    array = counting((2, 4, 4, 4))
    entry = cann.laid_out(array, "NC1HWC0", "NHWC")
    assumed = read(entry)
    assert "assumed NCHW; NHWC would fit too" in assumed.note
    np.testing.assert_array_equal(assumed, array.transpose(0, 3, 1, 2))
    for tensor in (
        read(entry, axes="nhwc"),
        read(entry, axes="HWCN,NHWC"),
        read(entry | {"origin": cann.NHWC}),
        read(entry | {"origin": cann.NCHW}, axes="NHWC"),
        read(entry | {"origin": cann.HWCN}, axes={"output0": "NHWC"}),
    ):
        np.testing.assert_array_equal(tensor, array)
        assert tensor.note == ""
    assert "HWCN does not fit: read as NCHW" in read(entry, axes="output0=HWCN").note


def test_a_plain_transposition_is_undone():
    array = counting((2, 3, 4, 5))
    stored = array.transpose(0, 2, 3, 1)
    tensor = read(cann.tensor(stored, format=cann.NHWC, original=array.shape))
    np.testing.assert_array_equal(tensor, array)
    assert read(cann.tensor(stored, format=cann.NHWC, original=stored.shape)).layout is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"format": 38, "original": (2, 3)}, "cannot convert the layout FRACTAL_ZN_LSTM"),
        ({"format": 200, "original": (2, 3)}, "cannot convert the layout format 200"),
        ({"format": 29, "original": (2, 33)}, "cannot hold the shape [2, 33]"),
        ({"format": 29}, "no logical shape"),
    ],
)
def test_a_layout_that_cannot_be_converted_keeps_its_bytes_and_says_so(fields, words):
    stored = counting((1, 1, 16, 16))
    tensor = read(cann.tensor(stored, **fields))
    np.testing.assert_array_equal(tensor, stored)
    assert words in tensor.note
    assert tensor.stored is None


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_builder_takes_a_layout(order):
    array = counting((35, 20), "float32")
    stored = np.array(cann.to_device(array, "FRACTAL_NZ"), order=order)
    layout = Layout("FRACTAL_NZ", array.shape)
    info = OperatorInfoBuilder("Scale", "scale").tensor(stored, TensorType.INPUT, layout=layout)
    with adump.capture("run.h5") as recorder, recorder.op(info.build()):
        stored *= 2
    with adump.open("run.h5") as dump:
        (tensor,) = dump.ops[0].inputs
        np.testing.assert_array_equal(tensor, array)
        np.testing.assert_array_equal(tensor.after, 2 * array)
        np.testing.assert_array_equal(tensor.stored, stored / 2)


def test_a_converted_dump_keeps_both_forms(tmp_path):
    array = counting((2, 4, 4, 4))
    entry = cann.laid_out(array, "NC1HWC0", "NHWC")
    source = adump.open(cann.write(cann.file_name(), [entry]), axes="NHWC")
    write_copy(source, tmp_path / "copy.h5")
    with adump.open("copy.h5") as dump:
        (tensor,) = dump.ops[0].inputs
        np.testing.assert_array_equal(tensor, array)
        assert tensor.stored.numpy().tobytes() == entry["data"]


@pytest.mark.parametrize("shape", [(1 << 12, 1 << 9), (1 << 18, 32)])
def test_walking_a_large_tensor_reads_each_byte_once(shape, monkeypatch):
    m, k = shape
    stored = np.ones((k // 16, m // 16, 16, 16), np.int8)
    tensor = read(cann.tensor(stored, format=cann.FRACTAL_NZ, original=shape))
    reads, original = [], layouts.StridedSource.__call__
    monkeypatch.setattr(
        layouts.StridedSource,
        "__call__",
        lambda self, box: reads.append((part := original(self, box)).size) or part,
    )
    assert sum(int(block.sum()) for block in tensor.blocks()) == m * k == sum(reads)
