"""Runs a corpus, and prints each bug's truth beside adump's explanation."""

import argparse
import importlib
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from .bug import BF16, C32

COLUMNS = ("bugs", "found", "fitting", "not fitting", "unexplained", "false alarms")


def measure(bug, folder):
    start = time.process_time()
    fault = bug.diff(folder / "faulty.h5").first_fault
    seconds = time.process_time() - start
    diagnosis = fault.diagnosis if fault is not None else None
    kind, text, where = (str(getattr(diagnosis, f, "") or "") for f in ("kind", "text", "where"))
    if fault is None:
        outcome = "not found"
    elif not kind:
        outcome = "unexplained"
    elif re.search(bug.pattern, f"{kind} {text}", re.IGNORECASE):
        outcome = "fitting"
    else:
        outcome = "not fitting"
    return {
        "name": bug.name,
        "family": bug.family,
        "dtype": bug.dtype,
        "route": bug.call.route,
        "truth": bug.truth,
        "pattern": bug.pattern,
        "outcome": outcome,
        "kind": kind,
        "text": text,
        "where": where,
        "limit": getattr(diagnosis, "limit", ""),
        "seconds": round(seconds, 2),
        "false_alarm": not bug.diff(folder / "mended.h5", mended=True).passed,
    }


def show(row):
    print(f"{row['name']}: {row['outcome']} ({row['seconds']} s)")
    print(f"  truth  {row['truth']}")
    if row["kind"]:
        print(f"  adump  {row['kind']}: {row['text']}")
    if row["where"]:
        print(f"  where  {row['where']}")
    if row["limit"]:
        print(f"  limit  {row['limit']}")
    if row["false_alarm"]:
        print("  FALSE ALARM on the mended kernel")


def count(rows):
    outcomes = [row["outcome"] for row in rows]
    return {
        "bugs": len(rows),
        "found": len(rows) - outcomes.count("not found"),
        **{name: outcomes.count(name) for name in ("fitting", "not fitting", "unexplained")},
        "false alarms": sum(row["false_alarm"] for row in rows),
    }


def check(bugs):
    """Whether each mended kernel is within rounding of float64, and each faulty one is far off."""
    unsound = 0
    for bug in bugs:
        mended, faulty = bug.error(mended=True), bug.error()
        # A 16-bit result is rounded once. A 32-bit one also shows the rounding of every step.
        allowed, clearly = (1, 8) if bug.dtype in (BF16, C32) else (64, 1000)
        sound = mended <= allowed and faulty >= clearly
        unsound += not sound
        print(f"{'ok' if sound else 'UNSOUND':8}{bug.name:68}{mended:8.2f} u{faulty:10.3g} u")
    print(f"{len(bugs)} bugs, {len({bug.mistake for bug in bugs})} mistakes, {unsound} unsound")
    return not unsound


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bugs", description=__doc__)
    parser.add_argument("corpus", help="a subpackage, such as first")
    parser.add_argument("--family", help="only this family")
    parser.add_argument("--name", default="", metavar="PATTERN", help="a regex on the bug's name")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--check", action="store_true", help="test the corpus, and not adump")
    options = parser.parse_args()

    bugs = [
        bug
        for bug in importlib.import_module(f".{options.corpus}", __package__).BUGS
        if options.family in (None, bug.family) and re.search(options.name, bug.name)
    ]
    if not bugs:
        parser.error("no bug matches")
    if options.check:
        return 0 if check(bugs) else 1

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for bug in bugs:
            rows.append(measure(bug, Path(folder)))
            show(rows[-1])
    families = dict.fromkeys(bug.family for bug in bugs)
    totals = {name: count([row for row in rows if row["family"] == name]) for name in families}
    totals["all"] = count(rows)
    print(f"\n{'family':14}" + "".join(f"{column:>14}" for column in COLUMNS))
    for family, total in totals.items():
        print(f"{family:14}" + "".join(f"{total[column]:14}" for column in COLUMNS))
    if options.json:
        options.json.write_text(json.dumps({"totals": totals, "bugs": rows}, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
