import importlib
import itertools

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import adump
from adump import OperatorInfoBuilder, TensorType
from adump.kernels import resize
from tests.support.onnx_models import capture_model, capture_node

COORDINATES = "coordinate_transformation_mode"
FLOOR = {COORDINATES: "asymmetric", "nearest_mode": "floor"}
CEIL = {"nearest_mode": "round_prefer_ceil"}
PILLOW = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
SPIKE = [0, 0, 0, 8, 0, 0, 0, 0]
IMAGE = np.random.default_rng(0).normal(size=(24, 35)).astype("f4")
_numbers = itertools.count()


def judge(*runs):
    """The results of a user's own kernels, each given as (input, output, attributes)."""
    with adump.capture(path := f"own{next(_numbers)}.h5") as recorder:
        for x, y, attributes in runs:
            x, y = (a if isinstance(a, np.ndarray) else np.array(a, "f4") for a in (x, y))
            builder = OperatorInfoBuilder("Resize", "resize").tensor(x, TensorType.INPUT)
            for name, value in attributes.items():
                builder.attr(name, value)
            with recorder.op(builder.tensor(y, TensorType.OUTPUT).build()):
                pass
    return adump.diff(path).ops


def not_matching(ops):
    return [(op.index, op.verdict, op.reason) for op in ops if op.verdict != "match"]


@pytest.fixture(scope="module")
def onnx_cases():
    """Importing the module builds its cases; ONNX's loader would build every operator's."""
    importlib.import_module("onnx.backend.test.case.node.resize")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    cases = [case for case in cases if case.name.startswith("test_resize_")]
    assert len(cases) >= 39
    return cases


def test_onnx_cases_give_their_expected_results(onnx_cases):
    for case in onnx_cases:
        (node,), ((inputs, (expected,)),) = case.model.graph.node, case.data_sets
        given = dict(zip(filter(None, node.input), inputs, strict=True))
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            given[attribute.name] = value.decode() if isinstance(value, bytes) else value
        result = resize(given.pop("X"), **given)
        np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-6, err_msg=case.name)


def test_onnx_cases_match_under_onnxruntime(onnx_cases):
    for case in onnx_cases:
        onnx.save(case.model, "case.onnx")
        names = [value.name for value in case.model.graph.input]
        path = capture_model("case.onnx", dict(zip(names, case.data_sets[0][0], strict=True)))
        assert adump.diff(path, strict=True).passed, case.name


LINEAR = {"mode": "linear"}
ASYMMETRIC = {**LINEAR, COORDINATES: "asymmetric"}
CORNERS = {**LINEAR, COORDINATES: "align_corners"}
# An input and a result, the attributes that give it, other attributes, and the diagnosis of those.
TABLE = [
    (
        [0, 3],
        [0, 1, 2, 3, 3, 3],
        ASYMMETRIC,
        LINEAR,
        "asymmetric, but the operator says half_pixel",
    ),
    (
        [0, 3],
        [0, 0, 1, 2, 3, 3],
        LINEAR,
        CORNERS,
        "half_pixel, but the operator says align_corners",
    ),
    (
        [0, 3],
        [0, 0.6, 1.2, 1.8, 2.4, 3],
        CORNERS,
        LINEAR,
        "matches align_corners, but the operator says half_pixel",
    ),
    (range(5), [0, 1, 3], FLOOR, CEIL, "matches asymmetric and floor, but"),
    (range(5), [0, 2, 4], CEIL, FLOOR, "Pillow's nearest (half_pixel and round_prefer_ceil)"),
    (range(20), [1, 5, 8, 11, 15, 18], CEIL, {}, "round_prefer_ceil, but the operator says round_"),
    (range(20), [1, 4, 8, 11, 14, 18], {}, CEIL, "matches round_prefer_floor, but"),
    (SPIKE, [0, 0], LINEAR, {**LINEAR, "antialias": 1}, "matches antialias=0, but"),
    (SPIKE, [1.25, 0.75], {**LINEAR, "antialias": 1}, LINEAR, "matches antialias=1, but"),
    (SPIKE, [10 / 7, 6 / 7], {**LINEAR, **PILLOW}, LINEAR, "that is Pillow's bilinear"),
]


@pytest.mark.parametrize(("x", "y", "right", "wrong", "text"), TABLE)
def test_the_table_of_conventions(x, y, right, wrong, text):
    good, bad = judge((x, y, right), (x, y, wrong))
    assert (good.verdict, bad.verdict, bad.diagnosis.kind) == ("match", "fault", "convention")
    assert text in bad.diagnosis.text


@pytest.mark.parametrize(
    ("y", "said", "text"),
    [
        (cv2.resize(IMAGE, (50, 9), interpolation=cv2.INTER_CUBIC), LINEAR, "matches cubic, but"),
        (
            cv2.resize(IMAGE, (50, 40), interpolation=cv2.INTER_CUBIC),
            {"mode": "cubic", "cubic_coeff_a": -0.5},
            "matches cubic_coeff_a=-0.75, but the operator says cubic_coeff_a=-0.5",
        ),
        (np.asarray(Image.fromarray(IMAGE).resize((9, 9))), {"mode": "cubic"}, "Pillow's bicubic"),
        (cv2.resize(IMAGE, (59, 40)), {**LINEAR, "scales": [1.7, 1.7]}, "taken from the lengths"),
        (
            cv2.resize(IMAGE, None, fx=1.55, fy=1),
            {**LINEAR, "scales": [1.02, 1.55]},
            "a plain copy along an axis whose length stays",
        ),
    ],
    ids=range(5),
)
def test_conventions_of_images(y, said, text):
    assert text in judge((IMAGE, y, said))[0].diagnosis.text


def test_a_fault_that_is_no_convention_is_not_called_one():
    right = cv2.resize(IMAGE, (70, 48))
    stale = right.copy()
    stale[30] = right[29]
    for op in judge((IMAGE, stale, LINEAR), (IMAGE, right * np.float32(1.0001), LINEAR)):
        assert op.verdict == "fault"
        assert op.diagnosis.kind != "convention"


def test_a_tie_may_tip_only_where_the_arithmetic_is_inexact():
    single = (np.arange(6, dtype="f4") + 0.5) / np.float32(6 / 20) - 0.5
    tipped = np.floor(single + 0.5)
    assert tipped.tolist() == [1, 5, 8, 11, 14, 18]
    ops = judge(
        (range(20), tipped, CEIL),
        (range(20), [1, 5, 8, 12, 15, 18], CEIL),
        (range(8), [1, 3, 4, 7], CEIL),  # halving is exact, so every tie is one
    )
    assert [op.verdict for op in ops] == ["match", "fault", "fault"]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_pillow_and_opencv_match(dtype):
    generator, runs = np.random.default_rng(1), []
    for _ in range(12):
        x = (generator.random(generator.integers(1, 60, 2)) * 255).astype(dtype)
        size = tuple(generator.integers(1, 90, 2).tolist())
        for mode, opencv, pillow in (("nearest", 0, 0), ("linear", 1, 2), ("cubic", 2, 3)):
            theirs = cv2.resize(x, size, interpolation=opencv)
            runs.append((x, theirs, {"mode": mode} if opencv else FLOOR))
            theirs = np.asarray(Image.fromarray(x).resize(size, pillow))
            runs.append((x, theirs, {"mode": mode, **PILLOW} if pillow else CEIL))
    assert not not_matching(judge(*runs))


def test_integers_get_no_more_than_their_rounding():
    x = (np.random.default_rng(2).random((20, 20)) * 200).astype("u1")
    y = cv2.resize(x, (33, 33))
    assert [op.verdict for op in judge((x, y + 3, LINEAR), (x, y, CORNERS))] == ["fault"] * 2
    large = np.array([2**62, 2**62 + 1])
    ops = judge((large, large.repeat(2), {}), (large, large[::-1].repeat(2), {}))
    assert [op.verdict for op in ops] == ["match", "fault"]


def test_float32_coordinates_on_a_long_axis_match_and_a_convention_does_not():
    x = torch.randn(1, 1, 30011, generator=torch.Generator().manual_seed(0))
    y = torch.nn.functional.interpolate(x, 41000, mode="linear").numpy()
    good, bad = judge((x.numpy(), y, LINEAR), (x.numpy(), y, CORNERS))
    assert (good.verdict, bad.verdict) == ("match", "fault")


def test_an_infinity_may_spread_only_through_a_weight_of_zero():
    x, inf, nan = [1, np.inf, 2, 3, 4, 5, 6], np.inf, np.nan
    y = [1, inf, inf, inf, 2, 2.5, 3, 3.5, 4, 4.5, 5, 5.5, 6]
    ops = judge(*((x, out, CORNERS) for out in (y, [nan, *y[1:]], [*y[:-1], nan], [9, *y[1:]])))
    assert [op.verdict for op in ops] == ["match", "match", "fault", "fault"]


def test_a_decorated_kernel_with_sizes_as_an_array():
    @adump.record("Resize")
    def kernel(x, sizes, mode="linear"):
        return cv2.resize(x, (50, 40))

    with adump.capture("run.h5"):
        kernel(IMAGE, np.array([40, 50]))
        kernel(IMAGE, (50, 40))
        kernel(IMAGE, (40, 50), mode="bilinear")
    good, swapped, unknown = adump.diff("run.h5").ops
    assert (good.verdict, swapped.verdict, unknown.verdict) == ("match", "fault", "unchecked")
    assert "one of nearest, linear, cubic" in unknown.reason


def test_sizes_that_no_memory_could_hold_are_a_wrong_shape():
    (op,) = judge((IMAGE, IMAGE, {"sizes": [1 << 39] * 2, "mode": "cubic"}))
    assert op.verdict == "fault"


def test_opset_10_is_asymmetric_and_leaves_nearest_shrinking_open():
    x, scales = IMAGE[None, None], np.float32([1, 1, 0.7, 1.6])
    assert adump.diff(capture_node("Resize", x, scales, opset=10, mode="linear")).passed
    assert adump.diff(capture_node("Resize", x, scales, opset=10)).ops[0].verdict == "unchecked"


def upsamples(path):
    return [op for op in adump.diff(path).ops if "upsample" in op.type]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atens_upsample_operators_match(dtype):
    generator = torch.Generator().manual_seed(0)
    calls = [(rank, {"mode": mode}) for rank in (1, 2, 3) for mode in ("nearest", "nearest-exact")]
    for corners in (False, True):
        for rank, mode in ((1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")):
            calls.append((rank, {"mode": mode, "align_corners": corners}))
            if rank == 2 and dtype is torch.float32:
                calls.append((rank, {"mode": mode, "align_corners": corners, "antialias": True}))
    with adump.capture("run.h5", torch=True):
        for rank, options in calls:
            x = torch.randn(1, 4, *(10, 20, 6)[:rank], generator=generator).to(dtype)
            torch.nn.functional.interpolate(x, (23, 6, 9)[:rank], **options)
            for scales in ((2.05, 0.7, 1.5), (1.05, 3, 0.5)):
                torch.nn.functional.interpolate(x, scale_factor=scales[:rank], **options)
    ops = upsamples("run.h5")
    assert len(ops) == 3 * len(calls)
    assert not not_matching(ops)


def test_an_aten_kernel_that_ignores_align_corners_is_diagnosed():
    @adump.record("aten.upsample_bilinear2d.vec")
    def kernel(input, output_size, align_corners, scale_factors):
        return torch.ops.aten.upsample_bilinear2d.vec(input, output_size, True, scale_factors)

    with adump.capture("run.h5"):
        kernel(torch.from_numpy(IMAGE)[None, None], None, False, [2.0, 1.5])
    text = upsamples("run.h5")[0].diagnosis.text
    assert text == "matches align_corners, but the operator says half_pixel"
