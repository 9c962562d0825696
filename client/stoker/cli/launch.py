"""`stoker launch`: runs a coding agent against a model, and changes none of the agent's files."""

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from typer import Argument, Context, Exit, Option
from typer.core import TyperCommand

import stoker
from stoker.cli import clients, options, terminal
from stoker.cli.agents import AGENTS, ServedModel, Setup
from stoker.cli.child import run_in_foreground
from stoker.config.file import ApiKey, Config, HttpConfig
from stoker.core.logs import start_logging
from stoker.gateway.listener import open_listener
from stoker_protocol.errors import ConfigError, ModelNotFoundError, WorkerUnavailableError
from stoker_protocol.service import SystemdNotifier

_HTTP_TIMEOUT_SECONDS = 10


class LaunchCommand(TyperCommand):
    """Leaves what follows `--` to the agent. Otherwise its first word could be taken for MODEL."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        super().parse_args(ctx, args[:end])
        ctx.args = args[end + 1 :]
        return args[end + 1 :]


def launch(
    invocation: Context,
    agent: Annotated[str, Argument(help=", ".join(AGENTS), autocompletion=lambda: [*AGENTS])],
    model: options.OptionalModel = None,
    context: options.ContextSize = None,
    assignments: options.ModelOptions = None,
    offline: options.Offline = False,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="A gateway to use, as on another machine.")
    ] = None,
    api_key: Annotated[
        str, Option(metavar="KEY", envvar="STOKER_API_KEY", help="The API key for --url.")
    ] = "",
) -> None:
    """Start a coding agent that uses a local model. Arguments after `--` go to the agent."""
    if agent not in AGENTS:
        raise ConfigError(f"There is no agent {agent!r}. Choose from {', '.join(AGENTS)}.")
    if (program := shutil.which(agent)) is None:
        advice = f"Install it with `npm install -g {AGENTS[agent].package}`."
        raise ConfigError(f"{agent} is not on the PATH. {advice}")
    model_options = options.parse_model_options(assignments, context_window_size=context)
    _exempt_loopback_from_proxies()
    server: AbstractContextManager[ServedModel]
    if url is None:
        server = _private_gateway(model, model_options, offline)
    elif model_options:
        raise ConfigError("With --url, the gateway's own config sets the model's options")
    else:
        server = nullcontext(_find_at_gateway(url, api_key.strip() or "unused", model))
    with server as served:
        _check_model(served, AGENTS[agent].min_context_size)
        code = _run_agent(program, invocation.args, AGENTS[agent].set_up(served))
    raise Exit(code)


@contextmanager
def _private_gateway(
    name: str | None, model_options: dict[str, Any], offline: bool
) -> Iterator[ServedModel]:
    """Serve a model of the running or a private worker on a free port, with a new API key."""
    from stoker.gateway.server import GatewayServer
    from stoker.gateway.worker_upstream import WorkerUpstream

    # Log lines would be drawn over the agent's screen.
    start_logging("INFO" if terminal.is_debugging() else "SILENT", "text")
    with ExitStack() as stack:
        client = stack.enter_context(clients.connect_or_spawn(offline=offline))
        name = name or _default_model(client)
        entry, info = clients.load_entry(client, name, model_options)
        key = ApiKey("launch", secrets.token_urlsafe())
        config = Config(http=HttpConfig("127.0.0.1:0", [key], drain_seconds=0))
        listener, upstream = open_listener(config), WorkerUpstream(client._connection, [entry])
        notifier = SystemdNotifier(enabled=False)
        server = GatewayServer(listener, config, upstream, notifier, on_tick=lambda: None)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        yield ServedModel(url, key.key, name, info.context_size, [*info.capabilities])


def _default_model(client: stoker.Client) -> str:
    """Prefer the operator's first chat model to one that another client has loaded."""
    status = client.status()
    can_chat = {each.model_id: each.model_type in ("LLM", "VLM") for each in status.models}
    for name in (*status.catalogue, *can_chat):
        if can_chat.get(name, True):
            return name
    raise ConfigError("No running worker has a chat model, so name one. `stoker ls` lists yours.")


class _ListedModel(msgspec.Struct):
    """An entry of a gateway's `/v1/models`. It has only its id until the model has loaded."""

    id: str
    context_length: int = 0
    capabilities: list[str] = msgspec.field(default_factory=lambda: ["chat"])


class _ModelList(msgspec.Struct):
    """The body of `/v1/models`."""

    data: list[_ListedModel]


def _find_at_gateway(url: str, api_key: str, name: str | None) -> ServedModel:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    models = _list_models(url, api_key)
    for each in models:
        if each.id == name or (name is None and "chat" in each.capabilities):
            if not each.context_length:
                raise WorkerUnavailableError(f"{url} has not loaded {each.id} yet")
            return ServedModel(url, api_key, each.id, each.context_length, each.capabilities)
    wanted, served = name or "a chat model", ", ".join(each.id for each in models) or "none"
    raise ModelNotFoundError(f"{url} does not serve {wanted}. Its models are: {served}")


def _list_models(url: str, api_key: str) -> list[_ListedModel]:
    from http.client import HTTPException
    from urllib import error, request

    if urlsplit(url).scheme not in ("http", "https"):
        raise ConfigError(f"--url must start with http:// or https://, unlike {url}")
    try:
        query = request.Request(f"{url}/v1/models", headers={"Authorization": f"Bearer {api_key}"})
        with request.urlopen(query, timeout=_HTTP_TIMEOUT_SECONDS) as response:
            return msgspec.json.decode(response.read(), type=_ModelList).data
    except (OSError, ValueError, HTTPException, msgspec.DecodeError) as cause:
        if isinstance(cause, error.HTTPError) and cause.code == 401:
            message = f"{url} needs a valid API key. Pass --api-key, or set STOKER_API_KEY."
            raise stoker.AccessDeniedError(message) from None
        raise WorkerUnavailableError(f"Cannot list the models at {url}: {cause}") from None


def _check_model(model: ServedModel, min_context_size: int) -> None:
    if "chat" not in model.capabilities:
        raise stoker.InvalidRequestError(f"{model.name} cannot chat, so no agent can use it")
    if model.context_size < min_context_size:
        terminal.print_warning(
            f"The context is {model.context_size:,} tokens, which leaves this agent little room"
            f" after its own prompt. Give it {min_context_size:,} or more with --context."
        )


def _exempt_loopback_from_proxies() -> None:
    """A proxy cannot reach this machine's loopback address, and should not see the prompts."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = "*" if given == "*" else ",".join(filter(None, [given, "127.0.0.1", "localhost"]))
    os.environ.update(no_proxy=hosts, NO_PROXY=hosts)


def _run_agent(program: str, arguments: list[str], setup: Setup) -> int:
    variables = {**os.environ, **setup.variables}
    environment = {name: value for name, value in variables.items() if value is not None}
    return run_in_foreground([program, *setup.flags, *arguments], environment)
