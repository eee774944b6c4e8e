"""A diff as one file that needs no network."""

from pathlib import Path

from adump.analysis.precision.results import Precision
from adump.analysis.results import DiffResult
from adump.report.page import excerpts
from adump.report.page.document import document
from adump.report.page.ranking import ranking_data
from adump.report.page.runs import opened
from adump.storage.outputs import new_file


def write_report(
    result: DiffResult, path: Path, overwrite: bool, precision: Precision | None = None
) -> None:
    with opened(result) as runs:
        page = document(
            runs,
            served=False,
            needs_widening=bool(precision and precision.keep),
            details=excerpts.details_excerpt(runs),
            ranking=precision and ranking_data(precision),
            **excerpts.values_excerpt(runs),
        )
    with new_file(path, overwrite) as scratch:
        scratch.write_text(page, "utf-8")
