"""`adump view` answers only its own user, and only about its dumps."""

import http.client
import signal
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.support import browser, stack
from tests.support.dumps import info, normal, write


def get(address, path="/", token=None, host=None, method="GET"):
    own = urlsplit(address)
    query = own.query if token is None else f"token={token}"
    connection = http.client.HTTPConnection(own.hostname, own.port, timeout=100)
    headers = {"Host": host} if host else {}
    connection.request(method, f"{path}{'&' if '?' in path else '?'}{query}", headers=headers)
    response = connection.getresponse()
    found = response.status, response.read().decode()
    connection.close()
    return found


@pytest.fixture(scope="module")
def address(stack_result):
    with browser.served(stack_result) as address:
        yield address


@pytest.mark.parametrize("path", ["/", "/details?row=0"])
def test_it_wants_its_token_and_its_own_name(address, path):
    assert get(address, path)[0] == get(address, path, host="localhost:9000")[0] == 200
    refused = [get(address, path, token=token) for token in ("", "wrong", "%C3%A9")]
    refused += [get(address, path, host=host) for host in ("a.invalid", "localhost.a.invalid:80")]
    assert {status for status, _ in refused} == {403}
    assert not any("actual.h5" in text or "layers" in text for _, text in refused)


def test_it_serves_no_file_and_only_reads(address):
    write("other.h5", info())
    assert [get(address, path)[0] for path in ("/other.h5", "/../other.h5")] == [404, 404]
    assert get(address, method="POST")[0] == 405


@pytest.mark.parametrize(
    ("query", "words"),
    [
        (f"details?row={stack.COUNT}", f"below {stack.COUNT}"),
        ("details?row=-1", "row is '-1'"),
        ("tensor?row=0&label=other.h5", "no values for other.h5"),
        ("tensor?row=0&label=output+0&against=x", "against is 'x'"),
        ("elements?row=0&label=output+0&box=0:1&across=0", "for each axis of [2, 3, 8]"),
        ("elements?row=0&label=output+0&box=0:1,0:1,0:9&across=0", "an end is '9'"),
        ("elements?row=0&label=output+0&box=0:1,0:1,0:1&across=0&down=0", "another axis"),
        ("ranking?limit=much", "must be a number"),
    ],
)
def test_a_bad_request_gets_one_line(address, query, words):
    status, text = get(address, f"/{query}")
    assert (status, words in text, "\n" in text) == (400, True, False), text


def test_the_command_prints_the_answer_and_serves_until_it_is_interrupted():
    write("a.h5", info("op", [], [normal(0, 4)]))
    write("e.h5", info("op", [], [normal(1, 4)]))
    command = [sys.executable, "-m", "adump", "view", "a.h5", "e.h5"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a runner may ignore it
    ) as process:
        try:
            assert process.stdout.readline().startswith("FAULT")
            address = next(line for line in process.stdout if line.startswith("Open ")).split()[1]
            assert address.startswith("http://127.0.0.1:")
            assert "<title>FAULT: a.h5</title>" in get(address)[1]
            write("a.h5", info("another"), overwrite=True)
            assert '"shape":[4]' in get(address, "/tensor?row=0&label=output+0&against=dump")[1]
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=100)[0].strip() in ("", "Ctrl-C stops the server.")
            assert process.returncode == 0
        finally:
            process.kill()


def test_a_busy_port_is_one_line(cli):
    write("a.h5", info())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("view", "a.h5", "--port", taken.getsockname()[1])
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.endswith("Address already in use; choose another --port\n")
