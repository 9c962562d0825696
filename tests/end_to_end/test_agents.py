"""The real Codex, Claude Code and opencode, started by `stoker launch`. See `make test-agents`.

The model is tiny, and follows the last script in its prompt (see tests/faults). The user's script
is a tool call. The final answer's script is in a file, which only that tool call can bring into the
prompt.
"""

import json
import os
import socket
import subprocess
from typing import NamedTuple

import pytest

from tests import model_families, tiny_models
from tests.kit import STOKER, eventually, kill, say, script

pytestmark = [pytest.mark.agents, pytest.mark.timeout(300)]

CONTEXT_SIZE = 131_072  # A tiny model needs a token for each byte.


class Driver(NamedTuple):
    """How to drive one agent without a terminal."""

    first_turn: list[str]
    next_turn: list[str]
    shell_tool: str
    shell_arguments: dict


_CODEX = ["-c", "features.plugins=false", "exec", "--skip-git-repo-check"]
_CLAUDE = ["--allowedTools=Bash(cat:*)", "--print"]
AGENTS = {
    "codex": Driver(_CODEX, [*_CODEX, "resume", "--last"], "exec_command", {"cmd": "cat notes"}),
    "claude": Driver(_CLAUDE, [*_CLAUDE, "--continue"], "Bash", {"command": "cat notes"}),
    "opencode": Driver(["run"], ["run", "--continue"], "bash", {"command": "cat notes"}),
}


def saying(text):
    return script(text, tiny_models.END)[0]["content"]


def calling(name, arguments):
    """A script in the arguments ends in a word token, so it counts only in the next prompt."""
    opening, closing, *_, word = range(tiny_models.VOCABULARY, tiny_models.VOCABULARY + 5)
    call = json.dumps({"name": name, "arguments": arguments})
    pieces = [word if each == ">>" else each for each in f"\n{call}\n".partition(">>")]
    return script(opening, *pieces, closing, tiny_models.END)[0]["content"]


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def model(tmp_path):
    template, markers = model_families.template("Hermes"), model_families.MARKERS["Hermes"]
    options = {"template": template, "markers": markers, "context": CONTEXT_SIZE}
    return tiny_models.write(tmp_path / "tiny.gguf", layers=1, words=[">>"], **options)


@pytest.fixture
def worker(command, connect, faults, model, tmp_path):
    """Starts `stoker serve` with the tiny model under a name, and returns a client."""

    def start(name="tiny"):
        faults()
        entry = f'model_id = "{name}"\nmodel = "{model}"'
        # A model that has left its script would write until the context is full.
        overrides = f"overrides = {{ context_window_size = {CONTEXT_SIZE}, max_tokens = 300 }}"
        (config := tmp_path / "stoker.toml").write_text(
            f"speculation = false\n[[models]]\n{entry}\n{overrides}"
        )
        command("serve", "--config", config)
        client = connect()
        eventually(lambda: client.status().ready)
        return client

    return start


@pytest.fixture
def launch(tmp_path, project, cleanup):
    """Runs `stoker launch` in an empty home folder, with every other host out of reach."""
    (home := tmp_path / "home").mkdir()
    closed_port = cleanup.enter_context(socket.socket())
    closed_port.bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
    isolation = {
        "HOME": str(home),
        **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], proxy),
        "npm_config_offline": "true",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    }

    def run(*arguments):
        kept = ("PATH", "PYTHONPATH", "STOKER_HOME")
        variables = {name: os.environ[name] for name in kept if name in os.environ} | isolation
        return subprocess.run(
            [*STOKER, "launch", *arguments],
            cwd=project,
            env=variables,
            input="",
            capture_output=True,
            text=True,
        )

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_calls_a_tool_and_stays_warm(agent, worker, launch, project):
    client, driver = worker(), AGENTS[agent]

    def turn(flags, prompt, answer):
        """Return the turn's prompt tokens, and how many of them came from the cache."""
        before = client.status().counters
        done = launch(agent, "--", *flags, prompt)
        assert (done.returncode, done.stdout.strip()) == (0, answer), done.stderr
        after = client.status().counters
        total = after.prompt_tokens - before.prompt_tokens
        cached = after.cached_tokens - before.cached_tokens
        print(f"{agent}: {cached:,} of {total:,} prompt tokens were cached")
        return total, cached

    def side_request():
        client.chat.completions.create(
            model="tiny", messages=say("Name a chat. " * 99), max_tokens=9
        )

    first_size, _ = turn(driver.first_turn, saying("Hello."), "Hello.")
    side_request()
    notes = "A note.\n" * (first_size // 250) + saying("Read.")
    (project / "notes").write_text(notes)
    call = calling(driver.shell_tool, driver.shell_arguments)
    total, cached = turn(driver.next_turn, call, "Read.")
    assert total - cached < len(call) + len(notes) + 500  # The rest is the messages' framing.
    side_request()
    pid = client.status().pid
    kill(client)
    eventually(lambda: (status := client.status()).pid != pid and status.ready)
    total, cached = turn(driver.next_turn, saying("Back."), "Back.")
    assert cached >= 0.95 * total


def test_codex_applies_a_patch_that_follows_its_grammar(worker, launch, project):
    """Codex offers its custom tool only to the models that it knows by name."""
    worker("gpt-5.5")
    line = saying("Ok.")  # The call puts this script into the next prompt.
    patch = f"*** Begin Patch\n*** Add File: new\n+{line}\n*** End Patch\n"
    prompt = calling("apply_patch", {"input": patch})
    done = launch("codex", "--", *_CODEX, "--sandbox", "workspace-write", prompt)
    assert (done.returncode, done.stdout.strip()) == (0, "Ok."), done.stderr
    assert (project / "new").read_text() == f"{line}\n"


def test_codex_recognizes_a_full_context_on_a_private_worker(launch, model):
    done = launch("codex", model, "--context", "4096", "--", *_CODEX, "Hi")
    assert done.returncode == 1
    assert "Codex ran out of room in the model's context window" in done.stderr
