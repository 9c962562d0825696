"""`stoker launch`, with a program in each agent's place. `make test-agents` runs the real ones."""

import json
import os
import signal
import socket
import subprocess
import sys
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.cli_kit import cli
from tests.http_kit import GatewayClient
from tests.kit import is_gone

# It reports how it was started, and then exits with the code that it reads.
AGENT = """
import json, os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
print(json.dumps([os.getpid(), sys.argv[1:], dict(os.environ)]), flush=True)
sys.exit(int(sys.stdin.readline() or 0))
"""


@pytest.fixture(autouse=True)
def agents(tmp_path, monkeypatch):
    for name in ("claude", "codex", "opencode"):
        (tmp_path / name).write_text(f"#!{sys.executable}{AGENT}")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.fixture
def launch(command):
    def start(*arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = command("launch", *arguments, text=True, start_new_session=True, **pipes)
        line = process.stdout.readline()
        assert line, process.stderr.read()
        return process, *json.loads(line)

    return start


def test_a_private_server_lasts_as_long_as_the_agent(launch, models, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    monkeypatch.setenv("no_proxy", "example.test")
    arguments = ["claude", models["dense"], "--context", 512, "--", "-p", "--", "a b"]
    process, _, flags, variables = launch(*arguments)
    assert flags == ["-p", "--", "a b"]
    assert "ANTHROPIC_API_KEY" not in variables
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "512"
    assert variables["NO_PROXY"] == "example.test,127.0.0.1,localhost"
    os.killpg(process.pid, signal.SIGINT)  # Ctrl-C cancels an agent's turn, and ends nothing.
    assert process.stdout.readline() == "interrupted\n"
    gateway = GatewayClient(f"{variables['ANTHROPIC_BASE_URL']}/v1")
    assert gateway.chat().status == 401
    sdk = gateway.sdk(api_key=variables["ANTHROPIC_AUTH_TOKEN"])
    response = sdk.responses.create(
        model=variables["ANTHROPIC_MODEL"], input="Hi", extra_body={"ignore_eos": True}
    )
    assert response.usage.total_tokens == 512
    _, log = process.communicate("7\n")
    assert (process.returncode, log.count("\n"), "--context" in log) == (7, 1, True)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port))


def test_the_running_worker_gives_the_default_model(launch, serve, connect, models):
    serve(
        toml=f'[[models]]\nmodel_id = "vectors"\nmodel = "{models["embedder"]}"'
    ).wait_until_ready()
    process, pid, flags, variables = launch("codex", "--", "exec", "Hi")
    assert flags[-2:] == ["exec", "Hi"]
    settings = tomllib.loads("\n".join(flags[1:-2:2]))
    assert (settings["model"], settings["model_context_window"]) == ("tiny", 8192)
    provider = settings["model_providers"][settings["model_provider"]]
    key = variables[provider["env_key"]]
    assert key not in " ".join(flags)
    sdk = GatewayClient(provider["base_url"]).sdk(api_key=key)
    usage = sdk.responses.create(model="tiny", input="Hi", max_output_tokens=1).usage
    assert connect().status().counters.prompt_tokens == usage.input_tokens
    process.terminate()
    assert (process.wait(), is_gone(pid)) == (128 + signal.SIGTERM, True)
    assert "cannot chat" in cli("launch", "codex", "vectors").err


def test_a_gateway_can_be_named(launch, serve):
    gateway = serve("--api-key", "secret").wait_until_ready()
    _, _, _, variables = launch("opencode", "--url", gateway.url, "--api-key", "secret")
    config = json.loads(variables["OPENCODE_CONFIG_CONTENT"])
    provider = config["provider"]["stoker"]
    assert (config["model"], provider["options"]["baseURL"]) == ("stoker/tiny", gateway.url)
    assert provider["models"]["tiny"]["limit"] == {"context": 8192, "output": 1024}
    assert variables["STOKER_API_KEY"] == "secret"
    address = urlsplit(gateway.url).netloc
    for arguments, code, cause in (
        (["--url", address], 5, "needs a valid API key"),
        (["other", "--url", address, "--api-key", "secret"], 3, "Its models are: tiny"),
        (["--url", address, "--context", 9], 2, "gateway's own config"),
    ):
        result = cli("launch", "opencode", *arguments)
        assert (result.code, cause in result.err) == (code, True)


def test_what_is_missing_is_named(tmp_path):
    (tmp_path / "codex").unlink()
    for agent, cause in (
        ("cursor", "Choose from claude, codex, opencode"),
        ("codex", "npm install -g @openai/codex"),
        ("claude", "name one"),
    ):
        result = cli("launch", agent)
        assert (result.code, cause in result.err) == (2, True)
