"""Unusual hosts, and the Windows and macOS branches as far as Linux can run them."""

import os
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

import stoker
from stoker.bundling.tuning import portability_warning
from stoker.config import paths
from tests.kit import STOKER, chat, eventually, fold, is_gone, kill, take

APP = """
import os, stoker, sys
model, report = sys.argv[1:]
with open(report, "a") as file:
    file.write("started ")
{before}
with stoker.spawn(config=dict(log_level="DEBUG")) as client:
    pid = client.status().pid
    os.write(1, b"noise"), os.write(2, b"noise")
    answer = client.completions.create(model=model, prompt="a", max_tokens=3, ignore_eos=True)
    assert client.status().pid == pid
    assert all(os.path.samefile(f"/dev/fd/{{each}}", os.devnull) for each in range(3))
with open(report, "a") as file:
    file.write(str(answer.usage.completion_tokens))
"""
WITHOUT_STREAMS = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
# As a `sitecustomize`, this removes the parent-death signal, cgroups and CPU affinity.
NOT_LINUX = """
import ctypes, os, pathlib, sys

def hide_cgroups(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/sys/fs/cgroup", "/proc/self/cgroup")):
        raise FileNotFoundError(arguments[0])

sys.addaudithook(hide_cgroups)
del os.sched_getaffinity
ctypes.CDLL.prctl = lambda *_: pathlib.Path(__file__).with_name("prctl_skipped").touch()
"""


class WindowsOs:
    """A proxy for `os` whose `name` is "nt". Changing the real `os.name` would break pathlib."""

    name = "nt"

    def __getattr__(self, attribute):
        return getattr(os, attribute)


@pytest.fixture
def not_linux(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NOT_LINUX)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    yield
    # Python ignores an error in `sitecustomize`, so check that a worker really used it.
    assert (tmp_path / "prctl_skipped").exists() or sys.platform != "linux"


@pytest.mark.parametrize(
    ("launcher", "before"),
    [(WITHOUT_STREAMS, "assert sys.stdout is None"), ([], "os.closerange(0, 3)")],
    ids=["never open", "closed later"],
)
def test_a_script_needs_no_main_guard_and_no_standard_streams(models, tmp_path, launcher, before):
    (app := tmp_path / "app.py").write_text(APP.format(before=before))
    (tmp_path / "numpy.py").write_text("raise SystemExit('The worker imported from the app')")
    command = [*launcher, sys.executable, app, models["dense"], report := tmp_path / "report"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert report.read_text() == "started 3"


def test_an_unsupervised_worker_needs_no_standard_streams(connect, cleanup):
    worker = cleanup.enter_context(subprocess.Popen([*WITHOUT_STREAMS, *STOKER, "worker"]))
    cleanup.callback(worker.kill)
    assert connect().status().pid == worker.pid
    worker.terminate()
    assert worker.wait() == 0


def test_on_windows_a_worker_uses_an_address_file_and_has_no_console(spawn, not_linux, monkeypatch):
    popen, flags = subprocess.Popen, []

    def start(*arguments, creationflags, **options):
        flags.append(creationflags)
        return popen(*arguments, **options)

    monkeypatch.setattr(paths, "os", WindowsOs())
    monkeypatch.setattr(subprocess, "CREATE_NO_WINDOW", 0x08000000, raising=False)
    monkeypatch.setattr(subprocess, "Popen", start)
    client = spawn()
    assert client.endpoint.startswith("file://")
    stream = chat(client, max_tokens=900, ignore_eos=True)
    chunks = take(stream, 2)
    kill(client)
    assert fold([*chunks, *stream]).usage[1] == 900
    client.status()
    assert flags == [0x08000000] * 2


def test_with_no_parent_death_signal_a_worker_still_ends_with_its_app(not_linux):
    code = "import os, stoker; c = stoker.spawn(); print(c.status().pid, flush=True); os._exit(0)"
    pid = int(subprocess.check_output([sys.executable, "-c", code]))
    eventually(lambda: is_gone(pid))


def test_an_app_frozen_without_the_hook_is_not_started_again(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(stoker.WorkerUnavailableError, match="PyInstaller hook"):
        stoker.spawn()


@pytest.mark.parametrize(("native", "says"), [("ON", "is tuned"), ("", "may be"), ("OFF", None)])
def test_only_a_portable_build_gets_no_warning(monkeypatch, native, says):
    text = f'set(GGML_AVX2 "OFF")\nset(GGML_NATIVE "{native}")\nset(GGML_NATIVE_DEFAULT "ON")'
    file = SimpleNamespace(name="ggml-config.cmake", read_text=lambda: text)
    monkeypatch.setattr(metadata, "files", lambda _: [file] if native else [])
    assert says in portability_warning() if says else not portability_warning()
