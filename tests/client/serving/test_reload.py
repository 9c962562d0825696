"""A reload never widens access by accident, and `/ready` and the model list track the worker."""

import os
import signal
import subprocess
from contextlib import closing

import psutil
import pytest

import stoker
from stoker.config import keys
from tests.http_kit import GatewayProcess
from tests.kit import eventually, kill

KEY = 'http.keys = [{name = "a", key = "old"}]\n'
OLD = {"authorization": "Bearer old"}


def entry(name, path):
    return f'[[models]]\nmodel_id = "{name}"\nmodel = "{path}"\n'


@pytest.fixture
def config(tmp_path):
    return tmp_path / "service.toml"


@pytest.fixture
def start(cleanup, config):
    def run(kind, text, *flags):
        config.write_text(text)
        return cleanup.enter_context(closing(GatewayProcess(kind, "--config", config, *flags)))

    return run


def not_ready(gateway):
    return gateway.fetch("/ready").status == 503


@pytest.mark.parametrize("kind", ["serve", "gateway"])
def test_a_reload_never_disables_authentication_or_drops_every_model(start, config, models, kind):
    tiny = entry("tiny", models["dense"])
    gateway = start(kind, KEY + tiny)
    for unfinished in ("", "[http]\n"):
        gateway.reload(config, unfinished)
        assert "names no model" in gateway.logged("not reloaded")
        assert (gateway.model_ids(**OLD), gateway.fetch("/v1/models").status) == (["tiny"], 401)

    gateway.reload(
        config, "limits.max_n = 2\nlimits.max_nesting = 9\nhttp.tls_cert = 'absent'\n" + tiny
    )
    gateway.logged("No API key is left")
    assert [gateway.fetch("/v1/models", **each).status for each in (OLD, {})] == [401, 401]
    changed = ["limits.max_nesting", *["limits.max_n"] * (kind == "gateway"), "http.tls_cert"]
    assert gateway.logged("need a restart").strip().endswith(f"restart: {', '.join(changed)}")

    gateway.reload(config, KEY + tiny)
    eventually(lambda: gateway.fetch("/v1/models", **OLD).status == 200)


@pytest.mark.parametrize("kind", ["worker", "serve"])
def test_the_last_client_key_can_be_revoked_in_each_way(command, connect, config, port, kind):
    (clients := config.parent / "clients").mkdir()
    server, ada = keys.generate(config.parent / "server"), keys.generate(clients / "ada")
    endpoint, public = f"tcp://127.0.0.1:{port}", ada[0].read_text()
    head = f'bind = "{endpoint}"\nkey = "{server[1]}"\n'
    config.write_text(f'{head}allow = ["clients"]')
    service = command(kind, "--config", config, stderr=subprocess.DEVNULL)

    def is_allowed():
        try:
            with stoker.connect(endpoint, key=ada[1], server_key=server[0]) as client:
                return bool(client.status())
        except stoker.AccessDeniedError:
            return False

    assert is_allowed()
    for revoking in ("allow = []", 'allow = ["clients"]', 'allow = ["clients/ada.key"]'):
        ada[0].unlink()
        config.write_text(head + revoking)
        service.send_signal(signal.SIGHUP)
        eventually(lambda: not is_allowed())
        ada[0].write_text(public)
        config.write_text(f'{head}allow = ["clients"]')
        service.send_signal(signal.SIGHUP)
        eventually(is_allowed)


def test_an_unsupervised_worker_keeps_its_models_and_names_what_needs_a_restart(
    command, connect, config, models
):
    config.write_text(tiny := entry("tiny", models["dense"]))
    worker = command("worker", "--config", config, stderr=subprocess.PIPE, text=True)
    client = connect()
    eventually(lambda: client.status().ready)
    for text, expected in [
        ("", "names no model"),
        (f"limits.max_n = 2\nthreads = 1\n{tiny}", "need a restart: limits.max_n, threads\n"),
    ]:
        config.write_text(text)
        worker.send_signal(signal.SIGHUP)
        assert expected in worker.stderr.readline()
        assert client.status().catalogue == ["tiny"]


def test_a_standalone_gateway_follows_its_workers_models(start, command, models, home):
    (workers := home / "worker.toml").write_text(entry("first", models["dense"]))
    worker = command("worker", "--config", workers, "--offline")
    follower = start("gateway", "").wait_until_ready()
    named = start("gateway", entry("alias", "first")).wait_until_ready()
    assert follower.model_ids() == ["first"]
    workers.write_text(entry("second", models["hybrid"]))
    worker.send_signal(signal.SIGHUP)
    eventually(lambda: follower.model_ids() == ["second"])
    assert follower.wait_until_ready().chat(max_tokens=1).status == 200
    eventually(lambda: not_ready(named))


def test_a_standalone_gateway_keeps_its_models_until_new_ones_load(start, command, config, models):
    command("worker")
    gateway = start("gateway", entry("first", models["dense"])).wait_until_ready()
    gateway.reload(config, entry("absent", "./absent.gguf"))
    gateway.logged("not reloaded")
    assert (gateway.model_ids(), gateway.fetch("/ready").status) == (["first"], 200)
    gateway.reload(config, entry("second", models["hybrid"]))
    eventually(lambda: gateway.model_ids() == ["second"])
    assert (gateway.fetch("/ready").status, gateway.chat(max_tokens=1).status) == (200, 200)


def test_the_gateway_becomes_ready_again_after_a_load_has_crashed_three_workers(
    start, command, models, request
):
    gateway, without_faults = start("gateway", entry("tiny", models["crashes"])), dict(os.environ)
    request.getfixturevalue("faults")
    for _ in range(3):
        assert command("worker").wait(30) == -signal.SIGABRT
    assert not_ready(gateway)
    command("worker", env=without_faults)
    gateway.logged("died 3 times")
    assert gateway.wait_until_ready().chat(max_tokens=1).status == 200


def test_a_suspended_worker_is_not_ready(serve, connect):
    gateway, native = serve(toml="supervisor.hang_seconds = 100").wait_until_ready(), connect()
    worker = psutil.Process(native.status().pid)
    worker.suspend()
    assert not_ready(gateway)
    worker.resume()
    gateway.wait_until_ready()


def test_a_stalled_decode_step_is_not_ready(serve, connect, faults):
    gateway, native = serve(toml="supervisor.hang_seconds = 100").wait_until_ready(), connect()
    with native.completions.create(prompt=[2], stream=True):  # This token hangs the step.
        eventually(lambda: not_ready(gateway))
        assert "stalled" in gateway.fetch("/ready").text
    kill(native)
    gateway.wait_until_ready()
