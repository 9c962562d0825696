"""`stoker serve` and `stoker worker` under a service manager: notifications, drains and reloads."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stoker
from stoker.config import keys
from tests import ROOT
from tests.http_kit import events
from tests.kit import ENDLESS, STOKER, chat, eventually, fold, kill, loaded, refusal, take

DEPLOY = ROOT / "deploy"
LONG = {"seed": 3, "max_tokens": 600, "ignore_eos": True}


@pytest.fixture
def systemd(home, monkeypatch):
    """A socket that receives notifications as systemd would."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path := str(home / "notify"))
        listener.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", path)
        monkeypatch.setenv("WATCHDOG_USEC", "1000000")
        yield listener


def wait_for_notification(systemd, state):
    while systemd.recv(64) != state:
        pass


def sends_nothing(systemd):
    systemd.settimeout(1.5)
    try:
        return not systemd.recv(64)
    except TimeoutError:
        return True


@pytest.mark.parametrize("kind", [["worker"], ["serve"], ["serve", "--http", "127.0.0.1:0"]])
def test_a_service_is_ready_when_loaded_and_drains_on_sigterm(
    systemd, command, connect, models, kind
):
    flags = ["--log-format", "json", "--log-level", "INFO"]
    service, client = command(*kind, models["dense"], *flags, stderr=subprocess.PIPE), connect()
    wait_for_notification(systemd, b"READY=1")
    assert client.status().ready
    wait_for_notification(systemd, b"WATCHDOG=1")
    stream = chat(client, **LONG)
    chunks = take(stream, 5)
    service.terminate()
    wait_for_notification(systemd, b"STOPPING=1")
    assert fold([*chunks, *stream]).finishes == {0: "length"}
    lines = [*map(json.loads, service.communicate()[1].splitlines())]
    assert service.returncode == 0
    assert stream.id in [line.get("request_id") for line in lines]


def test_a_hung_decode_loop_stops_the_watchdog_notifications(
    systemd, command, connect, faults, models, home
):
    (config := home / "stoker.toml").write_text("[supervisor]\nhang_seconds = 1")
    command("worker", models["dense"], "--config", config)
    wait_for_notification(systemd, b"WATCHDOG=1")
    with connect().completions.create(prompt=[2], stream=True):
        eventually(lambda: sends_nothing(systemd))


def test_requests_that_a_drain_cuts_off_or_refuses_resume_on_the_next_worker(
    command, connect, models, home
):
    (config := home / "stoker.toml").write_text("drain_seconds = 1")
    first, client = command("worker", models["dense"], "--config", config), connect()
    expected, stream = fold(chat(client, **LONG)), chat(client, **LONG)
    chunks = take(stream, 5)
    first.terminate()
    eventually(lambda: first.poll() is not None or not client.status().ready)
    late = chat(client, **LONG)
    assert first.wait() == 0
    command("worker", models["dense"])
    assert fold([*chunks, *stream]) == fold(late) == expected


def test_replacing_the_worker_under_load_drops_no_request(serve, connect):
    gateway, done = serve(toml="drain_seconds = 0.2").wait_until_ready(), []
    request = {"seed": 3, "max_tokens": 200, "ignore_eos": True, "stream": True}

    def text():
        return "".join(e["choices"][0]["delta"]["content"] for e in events(gateway.chat(**request)))

    def keep_asking(_):
        return {text() for _ in iter(lambda: bool(done), True)}

    expected, client = text(), connect()
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(keep_asking, range(8))
        try:
            old = eventually(lambda: (status := client.status()).streams >= 4 and status.pid)
            kill(client, signal.SIGTERM)
            eventually(lambda: (now := client.status()).pid != old and now.counters.requests > 16)
        finally:
            done.append(True)
        assert set().union(*answers) == {expected}


def test_sighup_reloads_api_keys_and_models_and_survives_a_bad_config(serve, models, tmp_path):
    gateway = serve(toml='[http]\nkeys = [{name = "a", key = "old"}]').wait_until_ready()
    config, old, new = (
        tmp_path / "stoker.toml",
        *({"Authorization": f"Bearer {k}"} for k in ("old", "new")),
    )
    text = config.read_text()
    config.write_text("nonsense")
    gateway.process.send_signal(signal.SIGHUP)
    assert "not reloaded" in gateway.process.stderr.readline()
    assert gateway.chat(old, max_tokens=1).status == 200
    config.write_text(text.replace('"old"', '"new"').replace('"tiny"', '"other"'))
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: gateway.chat(new, model="other", max_tokens=1).status == 200)
    assert (gateway.chat(old).status, gateway.chat(new, model="tiny").status) == (401, 404)


@pytest.mark.parametrize("pool_setting", ["", "pool.max_models = 1"])
def test_a_reload_keeps_the_old_models_if_the_new_ones_fail_to_load(
    serve, connect, models, tmp_path, pool_setting
):
    gateway, client = serve(toml=pool_setting).wait_until_ready(), connect()
    config, broken = tmp_path / "stoker.toml", tmp_path / "broken.gguf"
    broken.write_bytes(Path(models["dense"]).read_bytes()[:-999])
    config.write_text(
        config.read_text().replace(models["dense"], str(broken)).replace('"tiny"', '"z"')
    )
    gateway.process.send_signal(signal.SIGHUP)
    assert "truncated" in gateway.process.stderr.readline()
    assert loaded(client) == ["tiny"]
    kill(client, signal.SIGTERM)
    eventually(lambda: gateway.metrics()["stoker_worker_restarts_total",])
    assert [each.id for each in gateway.wait_until_ready().sdk().models.list()] == ["tiny"]
    config.write_text(config.read_text().replace(str(broken), models["hybrid"]))
    gateway.process.send_signal(signal.SIGHUP)
    eventually(lambda: gateway.chat(model="z", max_tokens=1).status == 200)
    kill(client)
    eventually(lambda: loaded(client) == ["z"])


@pytest.mark.parametrize("kind", ["worker", "serve"])
def test_sighup_reloads_client_keys_and_the_catalogue(
    command, connect, models, tmp_path, port, kind
):
    server, ada, bob = (keys.generate(tmp_path / name) for name in ("server", "ada", "bob"))
    endpoint, config = f"tcp://127.0.0.1:{port}", tmp_path / "stoker.toml"

    def configure(client, model):
        entry = f'[[models]]\nmodel_id = "{model}"\nmodel = "{models[model]}"'
        config.write_text(
            f'bind = "{endpoint}"\nkey = "{server[1]}"\nallow = ["{client[0]}"]\n{entry}'
        )

    configure(ada, "dense")
    service = command(kind, "--config", config)
    stream = chat(
        connect(endpoint, key=ada[1], server_key=server[0]), on_token=id, **ENDLESS | {"n": 9}
    )
    take(stream, 1)
    configure(bob, "hybrid")
    service.send_signal(signal.SIGHUP)
    with pytest.raises(stoker.AccessDeniedError):
        list(stream)
    client = connect(endpoint, key=bob[1], server_key=server[0])
    eventually(lambda: loaded(client) == ["hybrid"])


def test_check_starts_nothing_and_names_what_is_wrong(models, home, tmp_path):
    names = [models["dense"], "not/fetched"]
    done = subprocess.run([*STOKER, "serve", *names, "--check"], capture_output=True)
    assert (done.returncode, list(home.iterdir())) == (0, [])
    (broken := tmp_path / "broken.gguf").write_bytes(Path(models["dense"]).read_bytes()[:-999])
    for flags, cause in {
        ("./absent",): "There is no model",
        (str(broken),): "truncated",
        ("--bind", "tcp://0.0.0.0:1"): "other machines",
        ("--http", "0.0.0.0:1"): "API key",
        ("--plugin", "absent"): "No module named 'absent'",
    }.items():
        assert cause in refusal("serve", "--check", *flags)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "stoker.service").read_text()
    (unit := tmp_path / "stoker.service").write_text(text.replace("/opt/stoker", sys.prefix))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "stoker.service" in done.stderr) == (0, False)


def test_an_answer_resumes_after_a_kill_under_supervisord(cleanup, connect, models, tmp_path):
    (config := tmp_path / "a b.toml").write_text("")
    tools = Path(sys.executable).parent
    environment = os.environ | {
        "STOKER_CONFIG": str(config),
        "PATH": f"{tools}:{os.environ['PATH']}",
    }
    arguments = [tools / "supervisord", "-c", DEPLOY / "supervisord.conf"]
    daemon = subprocess.Popen(arguments, env=environment, cwd=tmp_path, stdout=subprocess.PIPE)
    cleanup.enter_context(daemon)
    cleanup.callback(daemon.terminate)
    client = connect()
    client.reload(models["dense"])
    expected, stream = fold(chat(client, **LONG)), chat(client, **LONG)
    chunks = take(stream, 5)
    kill(client)
    assert fold([*chunks, *stream]) == expected
