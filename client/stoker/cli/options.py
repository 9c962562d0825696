"""The arguments and flags that several commands share. The servers' flags are in `serve`."""

import json
from contextlib import suppress
from typing import Annotated, Any

from typer import Argument, Option

from stoker.cli import clients
from stoker.config.normalize import suggest_name
from stoker_protocol.errors import ConfigError, StokerError
from stoker_protocol.options import ChatOptions


def _complete_model(incomplete: str) -> list[str]:
    with suppress(StokerError), clients.connect_or_spawn() as client:
        names = [*client.status().catalogue, *(model.id for model in client.models.list())]
        return [name for name in dict.fromkeys(names) if name.startswith(incomplete)]
    return []


_MODEL_HELP = "A .gguf file, a checkpoint folder, owner/repo[:QUANT] or a catalogue id."
Model = Annotated[str, Argument(help=_MODEL_HELP, autocompletion=_complete_model)]
OptionalModel = Annotated[str | None, Argument(help=_MODEL_HELP, autocompletion=_complete_model)]
Models = Annotated[list[str], Argument(help=_MODEL_HELP, autocompletion=_complete_model)]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Offline = Annotated[bool, Option("--offline", help="Use stored models, and download nothing.")]
ContextSize = Annotated[int | None, Option(metavar="TOKENS", min=1, help="The context length.")]
TemplateOverride = Annotated[
    str | None,
    Option(metavar="FILE", help="A Jinja chat template to use in place of the model's own."),
]
ModelOptions = Annotated[
    list[str] | None,
    Option(
        "--option",
        "-o",
        metavar="NAME=VALUE",
        help="Any load or sampling option, such as gpu_layers=20 or top_p=0.9. Can be repeated.",
    ),
]


def parse_model_options(assignments: list[str] | None, **flags: object) -> dict[str, Any]:
    """Combine the `-o NAME=VALUE` assignments with dedicated flags, which take precedence."""
    given_flags = {name: value for name, value in flags.items() if value is not None}
    return dict(map(parse_assignment, assignments or [])) | given_flags


def parse_assignment(assignment: str) -> tuple[str, object]:
    name, equals, text = assignment.partition("=")
    name = name.replace("-", "_")
    if not equals:
        raise ConfigError(f"An option is NAME=VALUE, not {assignment!r}")
    if name not in (known := ChatOptions.__struct_fields__):
        advice = suggest_name(name, known) or f"Choose from {', '.join(known)}."
        raise ConfigError(f"There is no option `{name}`. {advice}")
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text
