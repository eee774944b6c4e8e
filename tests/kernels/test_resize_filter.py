import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import adump
from adump.kernels import resize
from adump.kernels.resizing import filter as resize_filter
from adump.kernels.resizing.plan import make_plan

IMAGE = np.random.default_rng(0).normal(size=(13, 22))
SIZES = [(29, 31), (5, 7), (13, 47), (27, 3)]  # none has a tie that rounding could tip
FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
PILLOW = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
SPIKE = [0, 0, 0, 8, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("x", "attributes", "expected"),
    [
        ([0, 3], {"coordinate_transformation_mode": "asymmetric"}, [0, 1, 2, 3, 3, 3]),
        ([0, 3], {}, [0, 0, 1, 2, 3, 3]),
        ([0, 3], {"coordinate_transformation_mode": "align_corners"}, [0, 0.6, 1.2, 1.8, 2.4, 3]),
        (range(5), {"mode": "nearest", **FLOOR}, [0, 1, 3]),
        (
            range(20),
            {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
            [1, 5, 8, 11, 15, 18],
        ),
        (SPIKE, {}, [0, 0]),
        (SPIKE, {"antialias": 1}, [1.25, 0.75]),
        (SPIKE, PILLOW, [1.42857, 0.85714]),
    ],
)
def test_known_results(x, attributes, expected):
    result = resize(list(x), [len(expected)], **{"mode": "linear", **attributes})
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"mode": "nearest"}, FLOOR),
        ({"mode": "bilinear"}, {"mode": "linear"}),
        ({"mode": "bicubic"}, {"mode": "cubic"}),
        ({"mode": "bilinear", "antialias": True}, {"mode": "linear", **PILLOW}),
        ({"mode": "bicubic", "antialias": True}, {"mode": "cubic", **PILLOW}),
        (
            {"mode": "bicubic", "align_corners": True},
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        ),
    ],
)
def test_against_torch(size, theirs, ours):
    x = torch.from_numpy(IMAGE)[None, None]
    expected = torch.nn.functional.interpolate(x, size, **theirs)
    np.testing.assert_allclose(resize(x, size, axes=[-2, -1], **ours), expected, atol=1e-12)


def test_three_dimensions_and_a_scale_against_torch():
    x = torch.from_numpy(np.random.default_rng(1).normal(size=(2, 2, 5, 6, 7)))
    expected = torch.nn.functional.interpolate(x, scale_factor=(1.7, 0.6, 2.5), mode="trilinear")
    result = resize(x, scales=[1, 1, 1.7, 0.6, 2.5], mode="linear")
    np.testing.assert_allclose(result, expected, atol=1e-12)


@pytest.mark.parametrize("size", SIZES)
def test_against_pillow_and_opencv(size):
    x = IMAGE.astype("f4")
    for mode, pillow, opencv in (
        ("linear", Image.Resampling.BILINEAR, cv2.INTER_LINEAR),
        ("cubic", Image.Resampling.BICUBIC, cv2.INTER_CUBIC),
    ):
        theirs = Image.fromarray(x).resize(size[::-1], pillow)
        np.testing.assert_allclose(resize(x, size, mode=mode, **PILLOW), theirs, atol=1e-5)
        theirs = cv2.resize(x, size[::-1], interpolation=opencv)
        np.testing.assert_allclose(resize(x, size, mode=mode), theirs, atol=2e-5)
    theirs = cv2.resize(x, size[::-1], interpolation=cv2.INTER_NEAREST)
    assert np.array_equal(resize(x, size, **FLOOR), theirs)


def test_complex_empty_and_infinite_inputs():
    assert resize([0, 2j], [4], mode="linear").tolist() == [0, 0.5j, 1.5j, 2j]
    assert resize(np.ones((0, 3)), [0, 5], mode="cubic").shape == (0, 5)
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    assert resize([1, np.inf], [3], **corners).tolist() == [1, np.inf, np.inf]


def test_small_pieces_give_the_same_result(monkeypatch):
    whole = resize(IMAGE, (5, 47), mode="cubic", antialias=1)
    monkeypatch.setattr(resize_filter, "_WORK_ELEMENTS", 50)
    np.testing.assert_allclose(resize(IMAGE, (5, 47), mode="cubic", antialias=1), whole, atol=1e-14)


def test_a_box_of_a_huge_resize_takes_little_memory():
    side = 1 << 20  # 4 TiB, whose value is the row

    def rows(box):
        column = np.arange(box[0].start, box[0].stop, dtype="f4")[:, None]
        return np.broadcast_to(column, (len(column), box[1].stop - box[1].start))

    x = adump.Tensor("float32", (side, side), rows)
    plan = make_plan(x.shape, {"sizes": [side // 64] * 2, "mode": "linear", "antialias": 1})
    tracemalloc.start()
    try:
        block = resize_filter.resized(x, plan)((slice(100, 164), slice(0, 64)))
        assert tracemalloc.get_traced_memory()[1] < 100 << 20  # its inputs are 138 MiB in float64
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(block[:, 9], np.arange(100, 164) * 64 + 31.5)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "neither sizes nor scales"),
        ({"sizes": [2, 2], "scales": [1, 1]}, "give one"),
        ({"sizes": [2]}, "2 numbers, unless `axes`"),
        ({"sizes": [2.5, 2]}, "whole numbers"),
        ({"sizes": [-1, 2]}, "between 0 and"),
        ({"sizes": [1 << 20] * 2}, r"at most 2\^32 elements"),
        ({"scales": [np.nan, 1]}, "scales is"),
        ({"scales": [2, 2], "axes": [1, -1]}, "distinct axes"),
        ({"scales": [2, 2], "mode": "bilinear"}, "one of nearest, linear, cubic"),
        ({"scales": [2, 2], "antialiased": 1}, "Did you mean 'antialias'"),
        ({"scales": [2, 2], "coordinate_transformation_mode": "tf_crop_and_resize"}, "roi is"),
    ],
)
def test_bad_attributes(attributes, message):
    with pytest.raises(adump.AdumpError, match=message):
        resize(IMAGE, **attributes)
