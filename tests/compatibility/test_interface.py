"""Programs that were written for a release keep working."""

import sys

from tests.compatibility.interface import breaks, describe_commands, describe_library
from tests.compatibility.record import replay

CHANGES = """
import msgspec, stoker, stoker.tk
from typing import TypedDict, Unpack

# Additions
stoker.Client.added = lambda self, required: None
stoker.Client.status = lambda self, *, timeout=None, added=None: None

# Breaks
stoker.__all__.remove("OverloadedError")
del stoker.Stream.__enter__
stoker.Client.keep_alive = lambda self, *, seconds=None: None
stoker.Client.get_message = lambda self, model: None
stoker.Client.reset_chat = lambda self, timeout=None, keep_stats=False: None
stoker.AsyncClient.close = lambda self: None
stoker.Token.__annotations__.pop("part")
del stoker.Token.part
stoker.Client.generate.__annotations__["keywords"].__args__[0].__annotations__.pop("seed")

class Unload(msgspec.Struct, tag_field="kind", tag="unload"):
    __module__ = "stoker"
    uuid: str
    clientId: str
"""

FAKE_COMMAND = """
import sys, typer
app = typer.Typer(rich_markup_mode=None)

@app.command()
def keygen(name: str, force: bool = False): ...

@app.command()
def ls(json: str = ""): ...

app(sys.argv[1:])
"""


def test_the_library_config_keys_and_wire_fields_are_still_there(recorded):
    assert breaks(recorded("library"), describe_library()) == []


def test_the_commands_and_flags_are_still_there(recorded):
    assert breaks(recorded("commands"), describe_commands()) == []


def test_requests_over_http_and_the_wire_get_the_same_replies(recorded, files):
    assert breaks(recorded("replies"), replay(recorded("requests"), files)) == []


def test_a_changed_library_is_noticed(recorded):
    found = breaks(recorded("library"), describe_library(CHANGES))
    assert {*found} >= {
        "stoker.OverloadedError is gone",
        "stoker.Stream has lost __enter__",
        "stoker.Client.keep_alive has lost timeout",
        "stoker.Client.get_message now requires model",
        "stoker.Client.reset_chat has lost keep_stats as argument 0",
        "stoker.AsyncClient.close has lost async",
        "stoker.Token has lost part",
        "stoker.Client.generate has lost seed",
        "wire unload has lost content",
        "wire unload now requires clientId",
    }
    assert [each for each in found if "added" in each or "Client.status" in each] == []


def test_a_changed_command_is_noticed(recorded):
    found = breaks(recorded("commands"), describe_commands([sys.executable, "-c", FAKE_COMMAND]))
    assert {*found} >= {
        "$ stoker run is gone",
        "$ stoker ls has lost --json",
        "$ stoker keygen now requires argument 0",
    }
    assert [each for each in found if "--force" in each] == []


def test_a_changed_reply_is_noticed(recorded, files):
    requests = {
        "http": {"GET /health": ("/moved", None)},
        "wire": {"status": {"kind": "renamed"}, "keepAlive": {"kind": "status"}},
    }
    assert {*breaks(recorded("replies"), replay(requests, files))} >= {
        "reply to GET /health has lost status 200",
        "reply to wire status has lost return",
        "reply to wire keepAlive has lost $.leaseSeconds",
    }
