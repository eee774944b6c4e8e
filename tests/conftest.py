import json
from dataclasses import dataclass

import pytest
from click.testing import CliRunner

from adump.analysis.diagnose import budget
from adump.builders import active
from adump.kernels import registry


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def cli():
    """Run `adump` in this process. An exception that would be a traceback fails the test."""
    from adump.cli import main

    def run(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def verdicts_only(monkeypatch):
    """For tests that read no explanation: the search for one ends at once."""
    monkeypatch.setattr(budget, "SECONDS", 0)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has a directory and references of its own, and leaves no capture open."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setenv("ADUMP_DEBUG", "1")
    for variable in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(variable, raising=False)
    yield
    assert not active.OPEN
