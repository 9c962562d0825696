"""Sends requests to a real worker and gateway, and describes the replies as `interface` does."""

import json
from contextlib import closing

from tests.http_kit import GatewayProcess
from tests.kit import Wire

PLUGIN = """
def register(plugins):
    plugins.add_handler("echo", lambda message: message)
"""


def describe_replies(requests, folder, models):
    """Send `requests["http"]` and `requests["wire"]` in order. `models` maps ids to files."""
    (folder / "echo.py").write_text(PLUGIN)
    entries = [
        f"[[models]]\nmodel_id = '{name}'\nmodel = '{path}'" for name, path in models.items()
    ]
    (config := folder / "exchanges.toml").write_text("\n".join(entries))
    endpoint = f"ipc://{folder}/exchanges.sock"
    flags = ("--config", config, "--bind", endpoint, "--plugin", folder / "echo.py", "--offline")
    with closing(GatewayProcess("serve", *flags)) as site, closing(Wire(endpoint)) as wire:
        site.wait_until_ready()
        found = {}
        for name, (path, body) in requests["http"].items():
            found[f"reply to {name}"] = {"offers": sorted(_http_reply(site.fetch(path, body)))}
        for name, request in requests["wire"].items():
            wire.socket.send_json({"uuid": name, **request})
            while (reply := wire.receive())["kind"] == "generateProgressCallback":
                pass
            outcome = reply["content"]["name"] if reply["kind"] == "throw" else reply["kind"]
            found[f"reply to wire {name}"] = {
                "offers": sorted({outcome, *_paths(reply["content"])})
            }
        return found


def _http_reply(response):
    kind = response.getheader("content-type").partition(";")[0]
    lines = response.text.splitlines()
    if kind == "application/json":
        fields = _paths(json.loads(response.text))
    elif kind == "application/x-ndjson":
        fields = _paths([*map(json.loads, lines)])
    elif kind == "text/event-stream":
        fields = _paths([json.loads(line[5:]) for line in lines if line.startswith("data: {")])
    else:
        names = {line.split()[2] for line in lines if line.startswith("# TYPE stoker")}
        fields = {name for name in names if not name.endswith("_created")}  # Prometheus's own.
    return {f"status {response.status}", kind, *fields}


def _paths(value, path="$"):
    """The path to each value of a JSON document, with its type unless it is null."""
    if isinstance(value, dict):
        return {path}.union(*(_paths(each, f"{path}.{key}") for key, each in value.items()))
    if isinstance(value, list):
        return {path}.union(*(_paths(each, f"{path}[]") for each in value))
    kinds = {str: "string", bool: "boolean", int: "number", float: "number"}
    return {path} if value is None else {path, f"{path}: {kinds[type(value)]}"}
