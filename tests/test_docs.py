"""Every `python` and `sh` block of the manual runs, and the reference pages name everything."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import adump
from adump.analysis.verdict.rules import RULES
from adump.cli import main
from tests.support.dumps import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```output\n(.*?)^```)?", re.S | re.M)


def run(command, status=0):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PATH": path})
    assert done.returncode == status, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_commands_run_and_print_what_is_shown(page):
    for language, code, shown in BLOCK.findall(page.read_text()):
        printed = ""
        if language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                status = re.search(r"# exit (\d+)$", line)
                printed += run(["bash", "-c", line], int(status[1]) if status else 0)
        elif named := re.match(r"# ([\w-]+\.py)\n", code):
            Path(named[1]).write_text(code)
        else:
            Path("block.py").write_text(code)
            printed = run([sys.executable, "block.py"])
        for line in shown.splitlines():  # "..." stands for what differs between machines
            assert re.search(".*".join(map(re.escape, line.split("..."))), printed), printed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_commands_for_the_readers_own_files_have_real_options():
    """They stand in `console` blocks, which cannot be run."""
    for page in PAGES:
        for name, rest in re.findall(r"^\$ .*?adump (\w+)([^#\n]*)", page.read_text(), re.M):
            known = {flag for option in main.commands[name].params for flag in option.opts}
            assert set(re.findall(r" (-[\w-]+)", rest)) <= known, (page.name, name, rest)


def test_the_readme_quotes_the_port_example():
    quoted = PAGES[0].read_text().split("$ adump diff port.h5 original.h5\n")[1].split("```")[0]
    assert set(quoted.splitlines()) <= set((ROOT / "docs" / "ports.md").read_text().splitlines())


def test_the_reference_pages_are_complete():
    cli, api = ((ROOT / "docs" / name).read_text() for name in ("cli.md", "api.md"))
    for name, command in main.commands.items():
        assert f"adump {name}" in cli
        flags = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
        assert [flag for flag in flags if not re.search(f"{flag}\\b", cli)] == []
    for module in (adump, adump.kernels, adump.runtime, adump.testing):
        assert all(hasattr(module, name) for name in module.__all__)
        assert [name for name in module.__all__ if not re.search(f"\\b{name}\\b", api)] == []


def test_the_manual_lists_the_verdict_rules_in_their_order():
    section = (ROOT / "docs" / "verdicts.md").read_text().split("## The rules")[1].split("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.M) == [rule.__name__ for rule in RULES]
