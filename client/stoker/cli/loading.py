"""The flags that say how a model is loaded, and its load, for `run` and `bench`."""

import json
from typing import Annotated, Any

from typer import Option

import stoker
from stoker.cli import terminal
from stoker.cli.progress import ProgressDisplay
from stoker.config.normalize import suggestion
from stoker_protocol.options import ChatOptions

Context = Annotated[int | None, Option(metavar="TOKENS", min=1, help="The context's size.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--option",
        "-o",
        metavar="NAME=VALUE",
        help="Any load or sampling option, such as gpu_layers=20 or top_p=0.9. Can be repeated.",
    ),
]


def read_options(settings: list[str] | None, **flags: object) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value is not None}
    return dict(map(_option, settings or [])) | given


def load(client: stoker.Client, model: str, options: dict[str, Any]) -> stoker.ModelInfo:
    with ProgressDisplay() as display:
        info: stoker.ModelInfo = client.reload(model, on_progress=display.show, **options)
    for warning in info.warnings:
        terminal.warn(warning)
    return info


def _option(setting: str) -> tuple[str, object]:
    name, equals, text = setting.partition("=")
    name = name.replace("-", "_")
    if not equals:
        raise stoker.ConfigError(f"An option is NAME=VALUE, not {setting!r}")
    if name not in (known := ChatOptions.__struct_fields__):
        advice = suggestion(name, known) or f"Choose from {', '.join(known)}."
        raise stoker.ConfigError(f"There is no option `{name}`. {advice}")
    try:
        return name, json.loads(text)
    except ValueError:
        return name, text
