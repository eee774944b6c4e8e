"""The page as one HTML document: its style, its scripts, the chart library and the data."""

import base64
import functools
import hashlib
import html
import importlib.util
import re
import string
from importlib import resources
from pathlib import Path
from typing import Any

import adump
from adump.model.errors import AdumpError
from adump.report import commands, diff_view
from adump.report.page import packing
from adump.report.page.answer import answer_data
from adump.report.page.runs import Runs
from adump.report.page.table import packed_table
from adump.report.text import safe

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)


def document(runs: Runs, *, served: bool, needs_widening: bool = False, **more: Any) -> str:
    """`more` is further data for the scripts. Only a served page may make requests."""
    result, script = runs.result, _script()
    charts, charts_hash = _charts()
    told = {"view": commands.view(result), "precision": commands.precision(result)}
    answer = answer_data(runs, needs_widening)
    data = {
        "served": served,
        "answer": packing.shown(answer),
        "commands": packing.shown(told),
        "table": packed_table(runs),
        **more,
    }
    policy = (
        f"default-src 'none'; script-src {_hash(script.encode())} {charts_hash}; "
        "style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    return string.Template(_asset("page.html")).substitute(
        policy=f"{policy}; connect-src 'self'" if served else policy,
        title=html.escape(f"{answer['headline']}: {safe(result.actual.name)}"),
        terminal=html.escape("\n".join(diff_view.diff_lines(result))),
        version=adump.__version__,
        style=_asset("page.css"),
        data=packing.as_json(data),
        charts=charts,
        script=script,
    )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("assets", name).read_text("utf-8")


def _script() -> str:
    """The modules as one script, each after those that it imports, since a file cannot import."""
    done: dict[str, str] = {}

    def add(name: str) -> None:
        source = _asset(name)
        for imported in _IMPORT.findall(source):
            if imported not in done:
                add(imported)
        done[name] = _EXPORT.sub("", _IMPORT.sub("", source))

    add("main.js")
    return "\n".join(done.values())


@functools.cache
def _charts() -> tuple[str, str]:
    """plotly.js, packed, and its hash. Python's side of plotly is not needed, nor imported."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise AdumpError("the report draws its charts with plotly; run `pip install plotly`")
    source = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return packing.packed(source), _hash(source)


def _hash(script: bytes) -> str:
    """How the page's security policy names a script that may run. No other can."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"
