"""Children that are started by a command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import adump
from adump.builders.children.commands import Command


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("PYTHONPATH=. python a.py", "of its own"),
        ("cd x && export PYTHONPATH=/y; ./train.py", "of its own"),
        ("bash -lc 'unset PYTHONPATH; python a.py'", "no PYTHONPATH"),
        ("env -i python3 a.py", "empty environment"),
        ("timeout 5 /bin/python3.11 -u -I a.py", "`python -I`"),
        ('PYTHONPATH=".:$PYTHONPATH" python a.py -I', ""),
        ("python -c 'PYTHONPATH = 1' && echo it's", ""),
        ("env -i ls", ""),
    ],
)
def test_a_shell_line_that_loses_the_hooks_is_known(line, said):
    found = list(Command.of(line, shell=True).without_hooks())
    assert [said in how for how in found] == [True] * bool(said)


def unrecorded(function, **settings):
    with adump.capture("run/{pid}.h5", overwrite=True, **settings) as recorder:
        adump.record("K")(lambda: 1)()
        function()
    with adump.open(recorder.path) as dump:
        return " ".join(dump.metadata.get("unrecorded", ()))


def test_a_shell_that_replaces_the_path_is_noted():
    pytest.importorskip("torch")
    assert "PYTHONPATH" in unrecorded(lambda: os.system("PYTHONPATH=. true"), torch=True)
    assert not unrecorded(lambda: os.system("PYTHONPATH=.:$PYTHONPATH true"), torch=True)


def test_a_spawned_child_with_an_empty_environment_learns_of_the_capture():
    code = "import os; open('told', 'w').write(os.environ['ADUMP_PARENTS'])"
    argv, plain = [sys.executable, "-c", code], os.posix_spawn
    assert not unrecorded(lambda: os.waitpid(os.posix_spawn(sys.executable, argv, {}), 0))
    assert json.loads(Path("told").read_text())[0][0] == os.getpid()
    assert os.posix_spawn is plain


@pytest.mark.parametrize("python", [True, False])
def test_a_python_child_that_outlives_the_capture_is_noted(python):
    command, children = [sys.executable, "-c", "input()"] if python else ["cat"], []
    try:
        said = unrecorded(lambda: children.append(subprocess.Popen(command, stdin=subprocess.PIPE)))
    finally:
        children[0].communicate(b"\n")
    assert ("still ran" in said) == python


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="it must wait and leave the status")
def test_a_child_that_has_ended_is_not_noted_and_keeps_its_status():
    children = []

    def run():
        children.append(subprocess.Popen([sys.executable, "-c", "exit(3)"]))
        os.waitid(os.P_PID, children[0].pid, os.WEXITED | os.WNOWAIT)

    assert (unrecorded(run), children[0].wait()) == ("", 3)


@pytest.mark.parametrize("ending", ["&", "& wait", "2>&1 && true"])
def test_a_child_in_the_background_of_a_shell_is_noted(ending):
    said = unrecorded(lambda: os.system(f"{sys.executable} -V > /dev/null {ending}"))
    assert ("background" in said) == (ending == "&")
