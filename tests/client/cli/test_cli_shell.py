"""The `stoker` command under a shell: Ctrl-C as it starts, closed pipes, and bash's completion."""

import os
import shlex
import shutil
import subprocess
import sys

import pexpect
import pytest

from tests.cli_kit import output
from tests.kit import STOKER

INTERRUPTED_IMPORT = """
import os, runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        os.kill(os.getpid(), signal.SIGINT)

module, sys.argv[1] = sys.argv[1], "--version"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
sys.addaudithook(interrupt)
runpy.run_module("stoker", run_name="__main__")
"""


@pytest.mark.parametrize("module", ["msgspec", "zmq", "typer"])
def test_ctrl_c_during_an_import_prints_no_traceback(module):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT, module], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


@pytest.mark.parametrize(
    "arguments", ["", "--help", "run --help", "cache clear -h", "worker --print-settings"]
)
def test_a_closed_pipe_prints_no_error(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing) as pipe:
        done = subprocess.run([*STOKER, *arguments.split()], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_bash_completes_a_name_with_a_colon_or_an_at_sign(spawn, models, tmp_path, monkeypatch):
    names = ["acme/tiny:Q8_0", "acme/tiny:Q4_K_M", "acme/big@v2:F16"]
    catalogue = [{"model_id": name, "model": models["dense"]} for name in names]
    (owner := spawn(None, config={"models": catalogue})).keep_alive()
    (program := tmp_path / "stoker").write_text(f'#!/bin/sh\nexec {shlex.join(STOKER)} "$@"')
    program.chmod(0o755)
    monkeypatch.setenv("STOKER_ENDPOINT", owner.endpoint)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with monkeypatch.context() as patch:
        patch.setenv("_STOKER_COMPLETE", "source_bash")
        (tmp_path / "completion.sh").write_text(output())
    variables = {"TERM": "dumb", "INPUTRC": os.devnull, "HISTFILE": os.devnull}
    with pexpect.spawn(
        "bash", ["--norc"], 60, cwd=tmp_path, env=os.environ | variables, encoding="utf-8"
    ) as bash:
        bash.sendline("source completion.sh")
        for typed, completed in {
            "run acme/tiny:Q8": "run acme/tiny:Q8_0",
            "run acme/tiny:": "run acme/tiny:Q",
            "run acme/t": "run acme/tiny:Q",
            "run acme/big@": "run acme/big@v2:F16",
            "run acme/big@v": "run acme/big@v2:F16",
            "run acme/big@v2:": "run acme/big@v2:F16",
            "run --seed=1 acme/b": "run --seed=1 acme/big@v2:F16",
            "rm acme/tiny:Q8_0 acme/tiny:Q4": "rm acme/tiny:Q8_0 acme/tiny:Q4_K_M",
            "run acme/tiny:Q8_0 --no-th": "run acme/tiny:Q8_0 --no-think",
        }.items():
            bash.sendline(f"stoker {typed}\t\x01echo LINE$((1+1)) ")  # Ctrl-A goes to the start.
            bash.expect(r"LINE2 stoker (.*?)\r\n")
            assert bash.match[1] == completed
