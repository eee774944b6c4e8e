"""The `adump_capture` fixture. pytest loads this at start-up, so it imports little."""

import itertools
import re
import shutil
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import adump

if TYPE_CHECKING:
    from adump.builders.recorder import Recorder

_FAILED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--adump-dir", default="adump-failures", help="where the dumps of failed tests are kept"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "adump(**options): options of the adump_capture fixture")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        item.stash[_FAILED] = True
    return report


@pytest.fixture
def adump_capture(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[Recorder]":
    """Capture the test. Its dump is kept if the test fails, and deleted if not."""
    marker = request.node.get_closest_marker("adump")
    scratch = tmp_path_factory.mktemp("adump") / "test.h5"
    recorder = adump.capture(scratch, **(marker.kwargs if marker else {}))
    yield recorder
    failed = request.node.stash.get(_FAILED, False)
    if failed:
        recorder.flush()
    with warnings.catch_warnings():
        if not failed:  # the dump will be deleted, so warnings about it are noise
            warnings.simplefilter("ignore", adump.AdumpWarning)
        recorder.close()
    if failed and scratch.exists():
        folder = request.config.invocation_params.dir / request.config.getoption("--adump-dir")
        kept = _free_path(folder, request.node.nodeid)
        shutil.move(scratch, kept)
        print(f"the dump is kept: adump diff {kept}")
    scratch.unlink(missing_ok=True)


def _free_path(folder: Path, test: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w-]+", "_", test, flags=re.ASCII).strip("_")[-150:]
    paths = (folder / (f"{stem}.{n}.h5" if n > 1 else f"{stem}.h5") for n in itertools.count(1))
    return next(path for path in paths if not path.exists())
