"""The `adump_capture` fixture. pytest loads this at start-up, so it imports little."""

import itertools
import re
import shutil
import warnings
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import adump

if TYPE_CHECKING:
    from adump.builders.recorder import Recorder

_FAILED = pytest.StashKey[bool]()
_RECORDER = pytest.StashKey["Recorder"]()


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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    __tracebackhide__ = True
    result = yield
    recorder = item.stash.get(_RECORDER, None)
    if (judge := _options(item)[1]) is not None:
        if recorder is None:
            raise adump.AdumpError("this test is to be judged, so it must take adump_capture")
        adump.testing.assert_matches(recorder, **judge)
    return result


def _options(item: pytest.Item) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The mark's options for the capture, and those for the diff if the dump is to be judged."""
    marker = item.get_closest_marker("adump")
    options = dict(marker.kwargs if marker else {})
    judge = options.pop("judge", False)
    return options, dict(judge) if isinstance(judge, Mapping) else {} if judge else None


@pytest.fixture
def adump_capture(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> "Iterator[Recorder]":
    """Capture the test. Its dump is kept if the test fails, and deleted if not."""
    options, judge = _options(request.node)
    scratch = tmp_path_factory.mktemp("adump") / "test.h5"
    recorder = request.node.stash[_RECORDER] = adump.capture(scratch, **options)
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
        print(f"the dump is kept: {_diff_command(kept, judge or {})}")
    scratch.unlink(missing_ok=True)


def _diff_command(path: Path, judge: Mapping[str, Any]) -> str:
    from adump.kernels.registry import References
    from adump.report.text import command

    with adump.open(path) as dump:
        words = References(judge.get("references")).words({op.type: 0 for op in dump.ops})
    if words is None:  # a reference lives inside the test, where no command can reach it
        return command("ls", path)
    for name in ("rtol", "atol", "rules"):
        words += [] if judge.get(name) is None else [f"--{name}", str(judge[name])]
    expected = [judge["expected"]] if isinstance(judge.get("expected"), str | Path) else []
    return command("diff", path, *expected, *words, *(["--strict"] if judge.get("strict") else []))


def _free_path(folder: Path, test: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[^\w-]+", "_", test, flags=re.ASCII).strip("_")[-150:]
    paths = (folder / (f"{stem}.{n}.h5" if n > 1 else f"{stem}.h5") for n in itertools.count(1))
    return next(path for path in paths if not path.exists())
