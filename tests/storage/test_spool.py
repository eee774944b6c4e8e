"""Table rows that have left memory. The expected tables are those of rows that never did."""

from unittest import mock

import h5py
import pytest

import adump
from tests.support.dumps import info, normal, put


def tables(path):
    with adump.capture(path) as recorder:
        with recorder.op(info("outer", [normal(0, 2)], task=(0, 999, 1))):
            for at in range(50):
                put(recorder, f"op{at}", [normal(at, 2)], [normal(at + 1, 3)], task=(0, at, 1))
        recorder.report_exception(0, 3, 1, 507015)
    with h5py.File(path) as file:
        operators = file["operators"][...]
        assert (operators["end_ns"] >= operators["start_ns"]).all()
        digests = file["tensors"][...][["op", "role", "shape", "digest"]].tolist()
        return operators[["type", "name", "status", "parent"]].tolist(), digests


@pytest.mark.parametrize("has_room", [True, False])
def test_the_tables_are_whole(has_room, monkeypatch):
    expected = tables("held.h5")
    assert [row[2] for row in expected[0]] == [b"ok"] * 4 + [b"failed"] + [b"ok"] * 46
    monkeypatch.setattr("adump.storage.tabling._HELD_RECORDS", 5)
    monkeypatch.setattr("adump.storage.spool._BATCH_ROWS", 7)
    if not has_room:
        full = mock.Mock(side_effect=OSError(28, "No space left on device"))
        monkeypatch.setattr("adump.storage.spool.write_at", full)
    assert tables("stored.h5") == expected
