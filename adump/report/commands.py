"""Commands for the reader to run next, each with the options that it needs to work."""

from collections.abc import Iterator

from adump.analysis.compare.tolerance import Override
from adump.analysis.results import DiffResult
from adump.analysis.verdict.results import Against, OpResult, Verdict, counted
from adump.report.text import command, free_name, source_words


def after_fault(result: DiffResult, op: OpResult) -> Iterator[tuple[str, str]]:
    """Labels and commands: to cut a fault out and judge it again, or else to look at it."""
    ours, theirs = source_words(result.actual_options), source_words(result.expected_options)
    if op.index is None:
        yield "next", command("show", result.expected, op.expected_index, *theirs)
        return
    # A dump that was put together in memory, as an export is, has other indices than its files.
    if result.expected_options and not result.actual_options and op.expected_index is not None:
        yield "next", command("show", result.expected, op.expected_index, *theirs)
        return
    in_memory = result.actual_options and result.expected and not result.expected_options
    if op.verdict is not Verdict.FAULT or op.against is Against.REGION or in_memory:
        yield "next", command("show", result.actual, op.index, *ours)
        return
    first = result.first_fault
    stem = "case" if first is None or first.index == op.index else f"case-op{op.index}"
    cases = [free_name(stem)]
    yield "next", command("convert", result.actual, "--op", op.index, "-o", cases[0], *ours)
    words = _judging_words(result, op)
    if op.against is Against.DUMP:
        cases.append(free_name(f"expected-{stem}"))
        # Across ranks, the partner is in the same dump.
        source, options = (result.expected, theirs) if result.expected else (result.actual, ours)
        yield "and", command("convert", source, "--op", op.expected_index, "-o", cases[1], *options)
    if words is not None and (words or cases[1:]):
        yield "then", command("diff", *cases, *words)


def _judging_words(result: DiffResult, op: OpResult) -> list[str] | None:
    """The options that judge `op` as this diff did; None if no command line can."""
    if result.job is None:
        return None
    finder = result.job.finder
    words = finder.references.words([op.type])
    if words is None:
        return None
    if op.against is Against.DUMP or result.expected is None:
        words += _tolerance_words(finder.rules.override(op.name, finder.override))
    return words


def view(result: DiffResult) -> str:
    """The command that serves this diff's page, with every value at hand."""
    words = _run_words(result)
    if result.job is not None:
        finder = result.job.finder
        across_ranks = result.expected is None and bool(result.job.expected)
        if not (across_ranks and finder.override == Override(0, 0)):  # that is its default
            words += _tolerance_words(finder.override)
        words += ["--rules", finder.rules.path] if finder.rules.path else []
        words += ["--across-ranks"] if across_ranks else []
    return command("view", *words, *(["--strict"] if result.strict else []))


def precision(result: DiffResult) -> str:
    """The command that writes a page with the precision ranking of the same runs."""
    return command("precision", *_run_words(result), "--html", "precision.html")


def _run_words(result: DiffResult) -> list[object]:
    """The dumps, how to read them, and the references that a command line can name."""
    words: list[object] = [*filter(None, (result.actual, result.expected))]
    words += source_words(result.actual_options)
    if result.job is not None:
        references = result.job.finder.references
        types = sorted({op.type for op, _ in counted(result.ops)})
        words += references.words([name for name in types if references.words([name])]) or []
    return words


def _tolerance_words(override: Override) -> list[str]:
    given = (("--rtol", override.rtol), ("--atol", override.atol))
    return [word for name, value in given if value is not None for word in (name, str(value))]
