"""`stoker run`: one answer on standard output, or a chat."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import stoker
from stoker.cli import clients, exits, loading, options, terminal
from stoker.cli.answer import Presenter
from stoker.cli.chat import Chat, content_of, image_at
from stoker.cli.prompt import Question
from stoker.cli.schema import read_format


def run(
    model: clients.Model,
    prompt: Annotated[
        list[str] | None,
        Argument(help="What to ask, after any text that is piped in."),
    ] = None,
    stdin: Annotated[
        bool | None,
        Option(
            "--stdin/--no-stdin",
            help="Wait for standard input however long it takes, or leave it unread.",
        ),
    ] = None,
    system: Annotated[str | None, Option(help="The system prompt.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image to ask about. Can be repeated.")
    ] = None,
    image_max_tokens: Annotated[
        int | None, Option(metavar="TOKENS", min=1, help="For each image. Fewer are faster.")
    ] = None,
    schema: Annotated[
        str | None,
        Option(metavar="FILE", help="A JSON Schema for the answer: a file, or its text."),
    ] = None,
    temperature: Annotated[float | None, Option(help="0 takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, Option(metavar="TOKENS", help="The longest answer.")] = None,
    seed: Annotated[int | None, Option(help="Makes the answer repeatable.")] = None,
    no_think: Annotated[bool, Option("--no-think", help="Answer without reasoning.")] = False,
    context: loading.Context = None,
    settings: loading.Settings = None,
    stats: Annotated[
        bool, Option("--stats", "--verbose", help="Show token counts and speeds.")
    ] = False,
    as_json: terminal.Json = False,
    offline: options.Offline = False,
) -> None:
    """Chat with a model, or answer one prompt."""
    chosen = loading.read_options(
        settings,
        context_window_size=context,
        image_max_tokens=image_max_tokens,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
    )
    defaults: dict[str, Any] = {
        "max_tokens": chosen.get("max_tokens"),  # The window keeps this much room.
        "response_format": None if schema is None else read_format(schema),
        "reasoning_effort": "none" if no_think else None,
    }
    images = [*map(image_at, image or [])]
    question = Question.read(" ".join(prompt or []), stdin)
    presenter = Presenter(stats, as_json, defaults["max_tokens"])
    with clients.any_worker(offline=offline) as client:
        loading.load(client, model, chosen)
        if question is None:
            return Chat(client, presenter, system, images, defaults).run()
        text = question.final_text()
        conversation = client.conversation(system, **defaults)
        ending = presenter.present(partial(conversation.stream, content_of(text, images)))
    if ending.interrupted:
        raise Exit(exits.INTERRUPTED)
    question.refuse_late_input()
    if ending.reason == "abort":
        raise stoker.AbortedError("The worker's owner cancelled the answer")
    if ending.reason == "length" and schema is not None:
        raise stoker.InvalidAnswerError("The answer was cut short, so it does not fit the schema")
