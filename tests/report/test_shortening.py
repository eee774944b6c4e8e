"""In the terminal, shortened names keep what tells them apart."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adump.report.shortening import shorten_names
from tests.support.dumps import info, write

MODULES = "post_attention_layernorm", "input_layernorm", "self_attn.q_proj", "self_attn.k_proj"
NAMES = [
    f"language_model.model.layers.{layer}.{module}/{op}"
    for layer in (1, 10, 11)
    for module in MODULES
    for op in ("mul", "add")
]


def test_a_listing_keeps_each_layer_and_tells_all_names_apart(cli):
    lines = cli("ls", write("a.h5", *map(info, NAMES))).out.splitlines()
    shown = [line.split()[3] for line in lines if re.match(r"\d+ +ok ", line)]
    assert len(set(shown)) == len(NAMES)
    for name, short in zip(NAMES, shown, strict=True):
        assert re.findall(r"\d+", short) == re.findall(r"\d+", name)
        assert short.endswith(name[-4:])


@pytest.mark.parametrize("width", [12, 26])
def test_names_that_differ_in_the_middle_of_one_word(width):
    names = [f"{'a' * 40}{letter}{'b' * 40}" for letter in "XY"]
    short = shorten_names(names, width)
    assert [re.findall("[XY]", short[name]) for name in names] == [["X"], ["Y"]]


@given(st.lists(st.text("ab1./ _", max_size=90), max_size=6), st.integers(4, 40))
def test_every_name_fits(names, width):
    short = shorten_names(names, width)
    assert all(len(short.get(name, name)) <= width for name in names)
