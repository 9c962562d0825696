"""Runs the `stoker` command as a script would."""

import json
import subprocess
from typing import NamedTuple

from tests.kit import STOKER


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def cli(*arguments, stdin=b""):
    done = subprocess.run([*STOKER, *map(str, arguments)], input=stdin, capture_output=True)
    return Ran(done.returncode, done.stdout.decode(), done.stderr.decode())


def output(*arguments, **keywords):
    ran = cli(*arguments, **keywords)
    assert ran.code == 0, ran.err
    return ran.out


def document(*arguments, **keywords):
    return json.loads(output(*arguments, "--json", **keywords))
