"""What all of a generation's choices are read by and held to. Built on a preparation thread."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.grammar.compiler import CompiledGrammar, ParserVocabulary, compiles
from stoker_engine.grammar.loosening import loosened, types_only
from stoker_engine.grammar.sources import GrammarSource, format_source
from stoker_engine.grammar.tool_calls import arguments_schema, calls_source
from stoker_engine.models.model import GenerativeModel
from stoker_engine.output.sampler import LogitBias
from stoker_engine.parsing.output_parser import OutputParser, ParserState
from stoker_engine.parsing.syntax import HERMES, THINK, ReasoningSyntax
from stoker_engine.parsing.tool_parser import ToolSet
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Schema
from stoker_protocol.requests import Body, ChatCompletionRequest


@dataclass
class OutputConfig:
    vocabulary: Vocabulary
    alphabet: ParserVocabulary
    parser: OutputParser
    """Each choice starts from a copy."""
    bias: LogitBias
    choices: int
    format: CompiledGrammar | None = None
    calls: CompiledGrammar | None = None
    must_call: bool = False
    max_reasoning_tokens: int | None = None
    banned_texts: tuple[bytes, ...] = ()

    @property
    def strict(self) -> bool:
        """Whether the answer is held to a grammar from its first token."""
        return self.must_call or self.format is not None

    @property
    def need_a_guide(self) -> bool:
        limited = self.max_reasoning_tokens is not None
        return bool(self.format or self.calls or self.banned_texts or limited)


def build_output_config(body: Body, model: GenerativeModel, prompt_ending: str) -> OutputConfig:
    vocabulary = model.vocabulary
    banned = [*vocabulary.suppressed, *(vocabulary.end_ids if body.ignore_eos else ())]
    bias = LogitBias(body.logit_bias or {}, banned)
    if isinstance(body, ChatCompletionRequest):
        rules = _chat_rules(body, model, prompt_ending, bias)
    else:
        alphabet = model.grammar_compiler.alphabet()
        rules = OutputConfig(
            vocabulary, alphabet, OutputParser(ParserState.TEXT), bias, body.choice_count
        )
    if body.response_format:
        rules.format = model.grammar_compiler.compile(
            format_source(body.response_format), rules.alphabet
        )
    if rules.strict and isinstance(body, ChatCompletionRequest):
        # Many models open with a space or a newline. Unless the format does too, that is dropped.
        starts = rules.format.after if rules.format else lambda _: None
        rules.parser.allow_blanks(bytes(each for each in b" \n" if not starts(bytes([each]))))
    return rules


def _chat_rules(
    body: ChatCompletionRequest, model: GenerativeModel, prompt_ending: str, bias: LogitBias
) -> OutputConfig:
    capabilities, formatted = model.prompt_builder.capabilities, body.response_format is not None
    # Any model may think aloud, but only one that is known to may do so ahead of a grammar.
    reasoning = capabilities.reasoning or (None if formatted or body.must_call else THINK)
    markers = capabilities.reasoning.markers if capabilities.reasoning else []
    markers += (capabilities.calls or HERMES).markers if body.callable_functions else []
    alphabet = model.grammar_compiler.alphabet(*markers)
    toolbox, calls = _calls(body, model, alphabet) if body.callable_functions else (None, None)
    stage = _first_stage(reasoning, prompt_ending)
    gap = capabilities.reasoning is not None and stage is not ParserState.ANSWERING
    return OutputConfig(
        model.vocabulary,
        alphabet,
        OutputParser(stage, reasoning, toolbox, gap=gap, verbatim=formatted),
        bias,
        body.choice_count,
        calls=calls,
        must_call=body.must_call,
        max_reasoning_tokens=body.max_reasoning_tokens,
        banned_texts=_banned_texts(body, capabilities, model.vocabulary),
    )


def _calls(
    body: ChatCompletionRequest, model: GenerativeModel, alphabet: ParserVocabulary
) -> tuple[ToolSet, CompiledGrammar]:
    capabilities, tools = model.prompt_builder.capabilities, enumerate(body.tools)
    syntax = capabilities.calls or HERMES
    places = {tool.function.name: f"tools[{at}].function.parameters" for at, tool in tools}
    several = body.parallel_tool_calls and isinstance(body.tool_choice, str)

    def written(schemas: dict[str, Schema]) -> tuple[ToolSet, GrammarSource]:
        toolbox = ToolSet(syntax, schemas, several=several, python_types=capabilities.python_types)
        return toolbox, calls_source(toolbox, places, escapes_unicode=capabilities.escapes_unicode)

    for schemas in _ever_looser(body, places, tagged=syntax.tags is not None):
        with suppress(InvalidRequestError):
            toolbox, source = written(schemas)
            if grammar := model.grammar_compiler.try_compile(source, alphabet):
                return toolbox, grammar
    toolbox, source = written(schemas)  # One of these raises an error that names the fault.
    return toolbox, model.grammar_compiler.compile(source, alphabet)


def _ever_looser(
    body: ChatCompletionRequest, places: dict[str, str], *, tagged: bool
) -> Iterator[dict[str, Schema]]:
    """The functions' schemas, in each form to try. Those of strict functions never change."""
    functions = body.callable_functions
    exact = {each.name: arguments_schema(each, places[each.name]) for each in functions}
    yield exact
    if lax := [each.name for each in functions if not each.strict]:
        looser = {n: loosened(exact[n], places[n], compiles, tagged=tagged) for n in lax}
        yield exact | looser
        yield exact | {name: types_only(schema) for name, schema in looser.items()}


def _banned_texts(
    body: ChatCompletionRequest, capabilities: TemplateCapabilities, vocabulary: Vocabulary
) -> tuple[bytes, ...]:
    """A model that has neither learnt a call's marker nor been shown it may write it as text."""
    if body.tool_choice != "none":
        return ()
    triggers = (capabilities.calls or HERMES).triggers
    knows_calls = capabilities.calls or any(message.tool_calls for message in body.messages)
    return tuple(each.encode() for each in triggers if knows_calls or each in vocabulary.specials)


def _first_stage(reasoning: ReasoningSyntax | None, prompt_ending: str) -> ParserState:
    if reasoning and prompt_ending.rstrip().endswith(reasoning.open):
        return ParserState.REASONING
    # Where parts are channels, every prompt ends as a closed block does.
    closed = reasoning and not reasoning.asides and prompt_ending.rstrip().endswith(reasoning.close)
    return ParserState.OPENING if reasoning and not closed else ParserState.ANSWERING
