"""What all of a generation's choices are read by and held to. Built on a preparation thread."""

from dataclasses import dataclass

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.dialect.families import HERMES, THINK, CallSyntax, ReasoningSyntax
from stoker_engine.dialect.parser import Parser, Stage
from stoker_engine.dialect.toolbox import Toolbox
from stoker_engine.grammar.alphabet import Alphabet
from stoker_engine.grammar.calls import arguments_schema, calls_source
from stoker_engine.grammar.compiler import Grammar
from stoker_engine.grammar.sources import format_source
from stoker_engine.model import Model
from stoker_protocol.requests import Body, ChatCompletionRequest


@dataclass
class Rules:
    vocabulary: Vocabulary
    alphabet: Alphabet
    parser: Parser
    """Each choice starts from a copy."""
    format: Grammar | None = None
    calls: Grammar | None = None
    must_call: bool = False
    max_reasoning_tokens: int | None = None

    @property
    def strict(self) -> bool:
        """Whether the answer is held to a grammar from its first token."""
        return self.must_call or self.format is not None


def rules_for(body: Body, model: Model, prompt_ending: str) -> Rules:
    if isinstance(body, ChatCompletionRequest):
        rules = _chat_rules(body, model, prompt_ending)
    else:
        rules = Rules(model.vocabulary, model.grammars.alphabet(), Parser(Stage.TEXT))
    if body.response_format:
        rules.format = model.grammars.compile(format_source(body.response_format), rules.alphabet)
    if rules.strict and isinstance(body, ChatCompletionRequest):
        # Many models open with a space or a newline. Unless the format does too, that is dropped.
        starts = rules.format.after if rules.format else lambda _: None
        rules.parser.allow_blanks(bytes(each for each in b" \n" if not starts(bytes([each]))))
    return rules


def _chat_rules(body: ChatCompletionRequest, model: Model, prompt_ending: str) -> Rules:
    habits, formatted = model.prompter.habits, body.response_format is not None
    # Any model may think aloud, but only one that is known to may do so ahead of a grammar.
    reasoning = habits.reasoning or (None if formatted or body.must_call else THINK)
    markers = habits.reasoning.markers if habits.reasoning else []
    tools = enumerate(body.tools)
    places = {tool.function.name: f"tools[{at}].function.parameters" for at, tool in tools}
    toolbox = _toolbox(body, habits.calls or HERMES, places) if body.callable_functions else None
    markers += toolbox.syntax.markers if toolbox else []
    stage = _first_stage(reasoning, prompt_ending)
    gap = habits.reasoning is not None and stage is not Stage.ANSWERING
    parser = Parser(stage, reasoning, toolbox, gap=gap, verbatim=formatted)
    alphabet = model.grammars.alphabet(*markers)
    calls = model.grammars.compile(calls_source(toolbox, places), alphabet) if toolbox else None
    return Rules(
        model.vocabulary, alphabet, parser, None, calls, body.must_call, body.max_reasoning_tokens
    )


def _toolbox(body: ChatCompletionRequest, syntax: CallSyntax, places: dict[str, str]) -> Toolbox:
    schemas = {
        each.name: arguments_schema(each, places[each.name]) for each in body.callable_functions
    }
    several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    return Toolbox(syntax, schemas, several=several)


def _first_stage(reasoning: ReasoningSyntax | None, prompt_ending: str) -> Stage:
    if reasoning and prompt_ending.rstrip().endswith(reasoning.open):
        return Stage.REASONING
    # Where parts are channels, every prompt ends as a closed block does.
    closed = reasoning and not reasoning.asides and prompt_ending.rstrip().endswith(reasoning.close)
    return Stage.OPENING if reasoning and not closed else Stage.ANSWERING
