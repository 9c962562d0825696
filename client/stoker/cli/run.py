"""`stoker run`: prints one answer, or starts an interactive chat."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import stoker
from stoker.cli import clients, options, terminal
from stoker.cli.answer import AnswerPrinter
from stoker.cli.prompt import PromptInput, find_image, message_content
from stoker.cli.schema import read_response_format
from stoker.cli.terminal import ExitCode


def run(
    model: options.Model,
    prompt: Annotated[
        list[str] | None, Argument(help="The prompt. It goes after any text that is piped in.")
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
        int | None,
        Option(metavar="TOKENS", min=1, help="The most tokens per image. Fewer are faster."),
    ] = None,
    schema: Annotated[
        str | None,
        Option(metavar="FILE", help="A JSON Schema for the answer, as a file or as JSON text."),
    ] = None,
    temperature: Annotated[
        float | None, Option(help="The sampling temperature. 0 is greedy decoding.")
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="TOKENS", help="The most tokens to generate.")
    ] = None,
    seed: Annotated[int | None, Option(help="The random seed, for a repeatable answer.")] = None,
    no_think: Annotated[bool, Option("--no-think", help="Answer without reasoning.")] = False,
    context: options.ContextSize = None,
    chat_template: options.TemplateOverride = None,
    assignments: options.ModelOptions = None,
    stats: Annotated[
        bool, Option("--stats", "--verbose", help="Show token counts and speeds.")
    ] = False,
    as_json: options.Json = False,
    offline: options.Offline = False,
) -> None:
    """Chat with a model, or answer one prompt."""
    model_options = options.parse_model_options(
        assignments,
        context_window_size=context,
        chat_template=chat_template,
        image_max_tokens=image_max_tokens,
        temperature=temperature,
        max_tokens=max_tokens,
        seed=seed,
    )
    defaults: dict[str, Any] = {
        "response_format": None if schema is None else read_response_format(schema),
        "reasoning_effort": "none" if no_think else None,
    }
    images = [*map(find_image, image or [])]
    prompt_input = PromptInput.read(" ".join(prompt or []), stdin)
    printer = AnswerPrinter(stats, as_json, model_options.get("max_tokens"))
    with clients.connect_or_spawn(offline=offline) as client:
        info = clients.load_model(client, model, model_options)
        if prompt_input is None:
            from stoker.cli.chat import InteractiveChat  # prompt_toolkit is slow to import.

            if sampling := terminal.format_sampling(info.sampling):
                terminal.print_note(f"Sampling with {sampling}.")
            chat = InteractiveChat(client, printer, system, images, defaults, model, model_options)
            return chat.run()
        content = message_content(prompt_input.final_text(), images)
        conversation = client.conversation(system, **defaults)
        ending = printer.print(partial(conversation.stream, content))
    if ending.interrupted:
        raise Exit(ExitCode.INTERRUPTED)
    prompt_input.fail_if_input_came_late()
    if ending.finish_reason == "abort":
        raise stoker.AbortedError("The worker's owner cancelled the answer")
    if ending.finish_reason == "length" and schema is not None:
        raise stoker.InvalidAnswerError("The answer was cut short, so it does not fit the schema")
