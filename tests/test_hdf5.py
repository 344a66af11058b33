"""Damage anywhere in a saved file is an error before HDF5 parses it."""

import hashlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import heldout as ho
from heldout import netcdf

TREE = xr.DataTree.from_dict(
    {"group": xr.Dataset({"x": ("row", np.arange(900.0)), "label": ("row", ["a", "bb"] * 450)})}
)
LAST_LINE = len("\nheldout assessment sha256 \n") + 64


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "whole.nc"
    netcdf.write(TREE, path, "assessment")
    return path


def assert_refused_unparsed(content, beside):
    path = beside.with_name("damaged.nc")
    path.write_bytes(content)
    with (
        mock.patch.object(xr, "open_datatree", side_effect=AssertionError("parsed")),
        pytest.raises(ho.DataError, match="is damaged"),
    ):
        netcdf.read(path)


def places(size):
    """Anywhere, and often in the superblock or around the digest."""
    return st.integers(0, size - 1) | st.integers(0, 100) | st.integers(size - 200, size - 1)


def test_xarray_opens_a_saved_file_with_no_engine_named(saved):
    with xr.open_datatree(saved) as opened:
        assert opened.attrs["format_version"] == 2
        assert opened.equals(TREE)
    assert netcdf.read(saved).equals(TREE)


def test_draws_are_compressed_and_keep_every_bit():
    draws = np.random.default_rng(0).lognormal(size=(2000, 100))
    draws[0, :4] = np.nan, -np.inf, -0.0, 5e-324
    part = xr.Dataset({"x": (("sample", "row"), draws)}, {"sample": np.arange(2000) * 2**40})
    tree = xr.DataTree.from_dict({"a%2Fb/forecast": part})
    for name in ("first.nc", "again.nc"):
        netcdf.write(tree, name, "assessment")
        tree = netcdf.read(name)
        assert Path(name).stat().st_size < 0.92 * draws.nbytes
        assert tree["a%2Fb/forecast/x"].values.tobytes() == draws.tobytes()
        assert tree["a%2Fb/forecast"].to_dataset().identical(part)


def test_the_digest_is_as_the_manual_describes_it(saved):
    content = saved.read_bytes()
    digest = hashlib.sha256(content[:-65]).hexdigest()
    assert content.endswith(f"\nheldout assessment sha256 {digest}\n".encode())


def test_every_bit_of_the_superblock_and_of_the_last_line_counts(saved):
    whole = saved.read_bytes()
    for place in [*range(56), *range(-LAST_LINE, 0)]:
        for bit in range(8):
            content = bytearray(whole)
            content[place] ^= 1 << bit
            assert_refused_unparsed(content, saved)


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["flip", "zero", "cut", "append"]))
def test_damage_anywhere_is_refused(saved, data, damage):
    whole = saved.read_bytes()
    content, place = bytearray(whole), data.draw(places(len(whole)))
    if damage == "flip":
        content[place] ^= 1 << data.draw(st.integers(0, 7))
    elif damage == "zero":
        block = slice(place, place + data.draw(st.sampled_from([1, 8, 512, 4096, len(whole)])))
        content[block] = bytes(len(content[block]))
    elif damage == "cut":
        assume(place != len(whole) - LAST_LINE)
        del content[place:]
    else:
        content += data.draw(st.binary(min_size=1))
    assume(content != whole)
    assert_refused_unparsed(content, saved)


def test_a_file_without_its_last_line_does_not_pass_for_format_1(saved):
    Path("cut.nc").write_bytes(saved.read_bytes()[:-LAST_LINE])
    with pytest.raises(ho.DataError, match="digest is cut off"):
        netcdf.read("cut.nc")


def test_a_cut_file_of_format_1_is_refused(saved):
    whole = (Path(__file__).parent / "store" / "format_1" / "result.nc").read_bytes()
    assert_refused_unparsed(whole[:-1], saved)
