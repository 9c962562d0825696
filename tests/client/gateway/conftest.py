"""A gateway whose models follow scripts, for the tests of its APIs through real SDKs."""

import os
import re
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pydantic
import pytest

import stoker
from tests import FAULTS, model_families, tiny_models
from tests.http_kit import GatewayProcess
from tests.kit import script

TH = 256
LONG_TEXT = " ".join(map(str, range(120)))
OSLO, ROME = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}')
CONFIG = """
speculation = false
[supervisor]
immediate_restarts = 100
[[models]]
model_id = "tiny"
model = "{chat}"
[[models]]
model_id = "small"
model = "{small}"
overrides = {{ context_window_size = 256 }}
[[models]]
model_id = "vision"
model = "{vision}"
[[models]]
model_id = "base"
model = "{base}"
[[models]]
model_id = "embedder"
model = "{embedder}"
"""


class Place(pydantic.BaseModel):
    city: str


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Rain in {city}"


class ScriptedGateway(GatewayProcess):
    """Serves the models in `CONFIG`. `tiny` has tool calls and reasoning in Hermes's syntax."""

    def __init__(self, home, models):
        # Jinja would drop the prompt's last newline, and then no answer would match its history.
        chat, self._markers = model_families.write(home, "Hermes", ending="{{ '' }}")
        small = tiny_models.write(home / "small.gguf", seed=1, context=2048)
        base = tiny_models.write(home / "base.gguf", template=None, fill_in=True)
        config, endpoint = home / "stoker.toml", f"ipc://{home}/worker"
        config.write_text(CONFIG.format(chat=chat, small=small, base=base, **models))
        variables = {
            "STOKER_HOME": str(home),
            "PYTHONPATH": os.pathsep.join([str(FAULTS), os.environ.get("PYTHONPATH", "")]),
            "SECONDS_PER_STEP": "0.005",
        }
        super().__init__(
            "serve", "--config", config, "--bind", endpoint, env=os.environ | variables
        )
        self.root = self.url.removesuffix("/v1")
        self.native = stoker.connect(endpoint)

    def prompt(self, *pieces):
        """A user's text that makes a model answer with these texts and markers, and then end."""
        tokens = (self._markers.get(each, each) for each in pieces)
        return script(*tokens, tiny_models.END)[0]["content"]

    def call_prompt(self, *calls, before=()):
        """A user's text that makes `tiny` call tools. Each call is a name and JSON arguments."""
        pieces = [*before]
        for name, arguments in calls:
            call = f'\n{{"name": "{name}", "arguments": {arguments}}}\n'
            # The grammar forces the name, and writes `th` as the one token that it can be.
            tokens = [TH if each == "th" else each for each in re.split("(th)", call)]
            pieces += ["<tool_call>", *tokens, "</tool_call>", "\n"]
        return self.prompt(*pieces[:-1])

    def kill_worker(self):
        """Kill the worker, which must be in the middle of an answer."""
        status = self.native.status()
        assert status.queue.running
        os.kill(status.pid, signal.SIGKILL)

    def close(self):
        self.native.close()
        super().close()


@pytest.fixture(scope="package")
def scripted(models):
    with (
        tempfile.TemporaryDirectory(prefix="stoker") as home,
        closing(ScriptedGateway(Path(home), models)) as gateway,
    ):
        yield gateway.wait_until_ready()
