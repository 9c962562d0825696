"""Log formatting, which must stop a caller's text from forging a record."""

import json
import logging
import subprocess

import pytest

from stoker_protocol.service import LogFormatter
from tests.kit import eventually

FORGERY = "é\nFORGED\rFORGED\x1b[2J\x00\x7f\x85FORGED\x9b\u2028FORGED\u202e\U000e0001"


def record(text):
    error = ValueError(text)
    made = logging.LogRecord("any", logging.ERROR, "", 0, "%s", (text,), (ValueError, error, None))
    made.request_id, made.stack_info = text, text
    return made


def test_a_text_record_is_one_line_and_its_traceback_is_marked():
    first, *trace = LogFormatter("text").format(record(FORGERY + "\ud83d")).split("\n")
    assert first.endswith("ERROR é" + ascii(FORGERY[1:] + "\ud83d")[1:-1])
    assert [line[:4] for line in trace] == ["  | "] * 4
    assert "".join(trace).isprintable()


def test_a_json_record_is_one_printable_line_of_valid_json():
    line = LogFormatter("json").format(record(FORGERY + "\ud83d"))
    assert line.isprintable()
    assert json.loads(line)["message"] == json.loads(line)["request_id"] == FORGERY + "?"


@pytest.mark.parametrize("kind", ["text", "json"])
def test_no_logger_of_a_service_lets_a_caller_forge_a_line(
    command, connect, open_wire, tmp_path, kind
):
    plugin = tmp_path / "noisy.py"
    warn = f"logging.getLogger('library').warning({FORGERY!a})"
    plugin.write_text(f"import logging\ndef register(plugins): {warn}")
    flags = ["--log-level", "trace", "--log-format", kind, "--plugin", plugin]
    service, client = command("serve", *flags, stderr=subprocess.PIPE), connect()
    eventually(lambda: client.status().ready)
    wire = open_wire(client.endpoint)
    wire.send("reload", {"modelId": FORGERY}, uuid=FORGERY)
    assert wire.receive()["kind"] == "throw"
    service.terminate()
    lines = service.communicate()[1].decode().split("\n")
    assert sum("FORGED" in line for line in lines) >= 2
    assert all(line.isprintable() and not line.startswith("FORGED") for line in lines)
