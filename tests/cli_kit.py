"""Runs the `stoker` command as a script would."""

import json
import subprocess
from typing import NamedTuple

from tests.kit import STOKER


class CommandResult(NamedTuple):
    """The exit code and output of a finished command."""

    code: int
    out: str
    err: str


def cli(*arguments, stdin=b""):
    done = subprocess.run([*STOKER, *map(str, arguments)], input=stdin, capture_output=True)
    return CommandResult(done.returncode, done.stdout.decode(), done.stderr.decode())


def output(*arguments, **keywords):
    """Run a command that must succeed, and return its standard output."""
    result = cli(*arguments, **keywords)
    assert result.code == 0, result.err
    return result.out


def document(*arguments, **keywords):
    """Run a command with `--json`, and return its parsed output."""
    return json.loads(output(*arguments, "--json", **keywords))
