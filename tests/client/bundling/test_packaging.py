"""Stoker when installed, in Jupyter and in a PyInstaller bundle. No test compiles llama.cpp."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from importlib import metadata
from types import SimpleNamespace

import psutil
import pytest
from PIL import Image

from tests import ROOT, http_kit
from tests.engine.store.test_importer import write_checkpoint
from tests.fake_hub import FakeHub
from tests.kit import chat, eventually, fold, is_gone

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(600)]
# The bundle tests take as long as all the others, so they run in their own xdist process.
bundling, installing = map(pytest.mark.xdist_group, ("bundling", "installing"))

APPS = ROOT / "tests" / "apps"
UV = os.path.abspath(os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools/bin/uv")


def run(*command, **variables):
    """Run a command outside the checkout, check that it succeeds, and return its result."""
    done = subprocess.run(
        command,
        cwd=os.environ.get("STOKER_HOME", "/"),
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(autouse=True)
def hide_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def build(project, folder):
    """The wheel is built from the source distribution, which checks that too."""
    run(UV, "build", project, "--out-dir", folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def light_wheel(tmp_path_factory):
    return build(ROOT / "client", tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A new repository is used, so that uncommitted changes are included."""
    run("git", "init", repository := tmp_path_factory.mktemp("stoker"))
    git = ["git", "-C", ROOT, "--git-dir", repository / ".git", "--work-tree", ROOT]
    run(*git, "add", "--all")
    run(*git, "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "All")
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module")
def without_compiling(tmp_path_factory):
    """Installer options that reuse this environment's versions and its compiled llama.cpp."""
    folder = tmp_path_factory.mktemp("wheels")
    binding = metadata.distribution("llama-cpp-python")
    tag = re.search(r"Tag: (.+)", binding.read_text("WHEEL"))[1]
    with zipfile.ZipFile(folder / f"llama_cpp_python-{binding.version}-{tag}.whl", "w") as packed:
        for file in binding.files:
            if file.hash or file.name == "RECORD":
                packed.write(file.locate(), str(file))
    pins = {f"{each.name}=={each.version}" for each in metadata.distributions()}
    (constraints := folder / "constraints.txt").write_text("\n".join(pins))
    return ["--find-links", folder, "--only-binary", "llama-cpp-python", "-c", constraints]


@pytest.fixture
def install(tmp_path, without_compiling):
    """A function that installs into a new environment, and returns its `bin` folder."""
    run(UV, "venv", "--python", sys.executable, venv := tmp_path / "venv")

    def add(*arguments):
        run(UV, "pip", "install", "--python", venv, *without_compiling, *arguments)
        return venv / "bin"

    return add


@pytest.fixture
def run_app(models, tmp_path, cleanup):
    """A function that runs tests/apps/tour.py with a given command, and checks its output."""
    (checkpoint := tmp_path / "checkpoint").mkdir()
    write_checkpoint(checkpoint)
    hub = cleanup.enter_context(closing(FakeHub()))
    hub.repos["acme/tiny"] = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    Image.new("RGB", (40, 30)).save(image := tmp_path / "it.jpg")

    def run_and_check(*command):
        arguments = models["dense"], models["vision"], image, "acme/tiny", "echo_plugin"
        done = run(*command, *arguments, HF_ENDPOINT=hub.url)
        assert done.stdout.split() == ["started", "answered"]
        assert "started" not in done.stderr

    return run_and_check


@installing
def test_the_wheel_holds_three_typed_packages_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"stoker", "stoker_engine", "stoker_protocol"}
    assert {f"{each}/py.typed" for each in packages} <= set(names)


@installing
def test_an_app_runs_when_stoker_is_installed_from_the_wheel(install, wheel, run_app, models):
    commands = install(wheel)
    run_app(commands / "python", APPS / "tour.py")
    assert run(commands / "stoker", "run", models["dense"], "Hi", "--max-tokens", "20").stdout


@installing
def test_an_app_runs_when_stoker_is_installed_from_a_git_url(install, run_app, git_url):
    run_app(install(git_url) / "python", APPS / "tour.py")


@installing
def test_the_light_wheel_is_the_full_one_without_the_engine(wheel, light_wheel):
    full, light = (
        {name: each.read(name) for name in each.namelist() if ".dist-info/" not in name}
        for each in map(zipfile.ZipFile, (wheel, light_wheel))
    )
    assert light == {name: full[name] for name in full if not name.startswith("stoker_engine/")}
    assert any(name.endswith("/LICENSE") for name in zipfile.ZipFile(light_wheel).namelist())


@installing
def test_an_app_is_tested_with_the_light_client_from_a_git_url(install, git_url, tmp_path):
    commands = install(f"{git_url}#subdirectory=client", "pytest")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.DOTALL)
    (tests := tmp_path / "test_app.py").write_text("\n".join(blocks))
    assert f"{len(blocks)} passed" in run(commands / "pytest", tests).stdout


@installing
def test_stoker_installs_over_the_light_client(install, wheel, light_wheel, run_app):
    install(light_wheel)
    commands = install(wheel)
    run_app(commands / "python", APPS / "tour.py")
    assert "both installed" in run(commands / "stoker", "doctor").stdout


@installing
def test_the_light_client_uses_a_worker_but_cannot_start_one(
    install, light_wheel, endpoint, models, monkeypatch
):
    commands = install(light_wheel)
    packages = run(UV, "pip", "freeze", "--python", commands / "python").stdout
    assert not re.search("llama|numpy|huggingface", packages)
    version = run(commands / "stoker", "--version").stdout
    assert version == f"stoker-client {metadata.version('stoker')}\n"
    assert "Only the client is installed" in run(commands / "stoker", "doctor").stdout
    shown = run(commands / "stoker", "show", models["dense"], "--json", STOKER_ENDPOINT=endpoint)
    assert json.loads(shown.stdout)["header"]["architecture"] == "llama"
    code = """
import stoker, sys
with stoker.connect(sys.argv[1]) as client:
    client.completions.create(model=sys.argv[2], prompt="a", max_tokens=1)
try:
    stoker.spawn()
except stoker.WorkerUnavailableError as error:
    print(error)
"""
    printed = run(commands / "python", "-c", code, endpoint, models["dense"]).stdout
    assert printed.startswith("Only stoker-client is installed")

    monkeypatch.setattr(http_kit, "STOKER", [commands / "stoker"])
    with closing(
        http_kit.GatewayProcess("gateway", models["dense"], "--connect", endpoint)
    ) as gateway:
        answer = gateway.chat(model=models["dense"], max_tokens=3, ignore_eos=True)
        assert json.loads(answer.text)["usage"]["completion_tokens"] == 3


@installing
def test_in_jupyter_a_worker_survives_an_interrupt_and_ends_with_the_kernel(models, home, cleanup):
    from jupyter_client.manager import start_new_kernel

    folders = {"IPYTHONDIR": str(home), "PYTHONPATH": os.pathsep.join(sys.path)}
    kernel, notebook = start_new_kernel(cwd=home, env=os.environ | folders)
    cleanup.callback(lambda: kernel.has_kernel and kernel.shutdown_kernel(now=True))
    cleanup.callback(notebook.stop_channels)

    def cell(code, expression="None"):
        reply = notebook.execute(code, user_expressions={"it": expression}, reply=True)["content"]
        assert reply["status"] == "ok", reply
        return reply["user_expressions"]["it"]["data"]["text/plain"]

    cell(f"import stoker; client = stoker.spawn(); client.reload({models['dense']!r})")
    pid = cell("", "client.status().pid")
    kernel.interrupt_kernel()
    ask = "completions.create(prompt='a', max_tokens=3, ignore_eos=True)"
    for call in (f"client.{ask}", f"await client.aio.{ask}"):
        assert cell(f"answer = {call}", "answer.usage.completion_tokens") == "3"
    assert cell("", "client.status().pid") == pid
    kernel.shutdown_kernel(now=True)
    eventually(lambda: is_gone(int(pid)))


@pytest.fixture(scope="module")
def bundles(wheel, tmp_path_factory):
    """Bundles built from the wheel, beside development tools that they must not include."""
    folder = tmp_path_factory.mktemp("bundles")
    site, work = folder / "site", folder / "work"
    run(UV, "pip", "install", "--python", sys.executable, "--target", site, "--no-deps", wheel)
    command = ["-m", "PyInstaller", APPS / "tour.spec", "--distpath", folder, "--workpath", work]
    log = run(sys.executable, *command, PYTHONPATH=f"{site}{os.pathsep}{APPS}").stderr
    modules = set(re.findall(r"\('(\w+)", (work / "tour/PYZ-00.toc").read_text()))
    yield SimpleNamespace(
        folder=folder / "folder/tour", file=folder / "file", log=log, modules=modules
    )
    shutil.rmtree(folder / "folder")


@bundling
@pytest.mark.parametrize("kind", ["folder", "file"])
def test_an_app_runs_in_a_bundle(bundles, run_app, kind):
    run_app(getattr(bundles, kind))


@bundling
def test_a_bundle_holds_nothing_that_its_app_does_not_use(bundles):
    tools = {"IPython", "PySide6", "_pytest", "hypothesis", "matplotlib", "mypy", "openai", "ray"}
    assert "stoker_engine" in bundles.modules
    assert not bundles.modules & tools


@bundling
def test_the_hook_warns_of_a_tuned_build(bundles):
    from stoker.bundling.tuning import portability_warning

    if not (warning := portability_warning()):
        pytest.skip("This build of llama.cpp is portable")
    assert f"WARNING: {warning}" in bundles.log


@bundling
def test_a_shared_worker_outlives_a_one_file_app(bundles, connect, models, cleanup):
    unpacked, pid = run(bundles.file, "share").stdout.split()
    worker = psutil.Process(int(pid))
    bootloader = (daemon := worker.parent()).parent()
    cleanup.callback(eventually, lambda: is_gone(bootloader.pid))
    cleanup.callback(daemon.terminate)
    assert not os.path.exists(unpacked)
    assert unpacked not in worker.environ()["LD_LIBRARY_PATH"]
    worker.kill()
    answer = chat(connect(), model=models["dense"], max_tokens=3, ignore_eos=True)
    assert fold(answer).usage[1] == 3


@bundling
def test_a_bundle_of_the_light_client_uses_a_worker(install, light_wheel, stoker_worker, tmp_path):
    commands = install(light_wheel, "pyinstaller")
    code = "import stoker\nprint(stoker.connect().generate('Hello'))"
    (app := tmp_path / "app.py").write_text(code)
    log = run(commands / "pyinstaller", app, "--distpath", tmp_path / "dist").stderr
    assert "stoker_engine" not in log
    stoker_worker.answer("Hi")
    assert run(tmp_path / "dist/app/app").stdout == "Hi\n"
