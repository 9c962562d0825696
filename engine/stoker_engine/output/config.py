"""Builds the parser, grammars and logit bias of a request. It runs on a preparation thread."""

from contextlib import suppress
from dataclasses import dataclass, replace

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.grammar.compiler import CompiledGrammar, ParserVocabulary, is_valid
from stoker_engine.grammar.loosening import schema_candidates
from stoker_engine.grammar.sources import GrammarSource, format_source, with_fixed_whitespace
from stoker_engine.grammar.tool_calls import calls_source
from stoker_engine.models.model import GenerativeModel
from stoker_engine.output.sampler import LogitBias
from stoker_engine.parsing.output_parser import OutputParser, ParserState, initial_state
from stoker_engine.parsing.syntax import HERMES, THINK
from stoker_engine.parsing.tool_parser import ToolSet
from stoker_engine.prompt.builder import Prompt, PromptBuilder
from stoker_engine.prompt.capabilities import TemplateCapabilities
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import JsonObjectFormat, JsonSchemaFormat, Schema
from stoker_protocol.requests import Body, ChatCompletionRequest


@dataclass
class OutputConfig:
    """The parsing and decoding settings that all of a generation's choices share."""

    vocabulary: Vocabulary
    parser_vocabulary: ParserVocabulary
    parser: OutputParser
    """The parser in its initial state. Each choice uses a copy."""
    bias: LogitBias
    choices: int
    format: CompiledGrammar | None = None
    calls: CompiledGrammar | None = None
    must_call: bool = False
    max_reasoning_tokens: int | None = None
    banned_texts: tuple[bytes, ...] = ()

    @property
    def requires_grammar(self) -> bool:
        """Whether the answer must match a grammar, so that free text is not allowed."""
        return self.must_call or self.format is not None

    @property
    def needs_guided_decoding(self) -> bool:
        limited = self.max_reasoning_tokens is not None
        return bool(self.format or self.calls or self.banned_texts or limited)


def build_output_config(
    body: Body, model: GenerativeModel, builder: PromptBuilder, prompt: Prompt
) -> OutputConfig:
    vocabulary = model.vocabulary
    banned = [*vocabulary.suppressed, *(vocabulary.end_ids if body.ignore_eos else ())]
    bias = LogitBias(body.logit_bias or {}, banned)
    if isinstance(body, ChatCompletionRequest):
        config = _chat_config(body, model, builder.capabilities, prompt, bias)
    else:
        parser_vocabulary = model.grammar_compiler.parser_vocabulary()
        config = OutputConfig(
            vocabulary, parser_vocabulary, OutputParser(ParserState.TEXT), bias, body.choice_count
        )
    if body.response_format:
        config.format = model.grammar_compiler.compile(
            format_source(body.response_format), config.parser_vocabulary
        )
    if config.requires_grammar and isinstance(body, ChatCompletionRequest):
        # Many models start with a space or a newline. Drop it, unless the format can start with it.
        format_accepts = config.format.matcher_after if config.format else lambda _: None
        config.parser.skip_whitespace(
            bytes(each for each in b" \n" if not format_accepts(bytes([each])))
        )
    if prompt.prefill:  # Whitespace in the middle of a text belongs to it.
        config.parser.whitespace_budget = 0
        if config.format and config.parser.state is ParserState.TEXT:
            config.format = _format_after(config.format, body, prompt.prefill)
    return config


def _format_after(grammar: CompiledGrammar, body: Body, prefill: str) -> CompiledGrammar:
    """Return the grammar of the rest of an answer, so that the whole matches the format."""
    is_json = isinstance(body.response_format, JsonObjectFormat | JsonSchemaFormat)
    if rest := grammar.after((with_fixed_whitespace(prefill) if is_json else prefill).encode()):
        return rest
    message = "The message to continue is not the start of an answer that matches `response_format`"
    raise InvalidRequestError(message, param="messages")


def _chat_config(
    body: ChatCompletionRequest,
    model: GenerativeModel,
    capabilities: TemplateCapabilities,
    prompt: Prompt,
    bias: LogitBias,
) -> OutputConfig:
    has_format = body.response_format is not None
    # `<think>` is parsed for any model, but only a known reasoning model may use it before output
    # that a grammar constrains.
    reasoning = capabilities.reasoning or (None if has_format or body.must_call else THINK)
    markers = capabilities.reasoning.markers if capabilities.reasoning else []
    markers += (capabilities.calls or HERMES).markers if body.callable_functions else []
    parser_vocabulary = model.grammar_compiler.parser_vocabulary(*markers)
    tool_set, calls = (
        _compile_tools(body, model, capabilities, parser_vocabulary)
        if body.callable_functions
        else (None, None)
    )
    state = initial_state(reasoning, prompt.ending)
    if reasoning and reasoning.answer_prefix and prompt.ending.endswith(reasoning.answer_prefix):
        # The template has started the content, so the model must not be made to start it again.
        reasoning, state = replace(reasoning, answer_prefix=""), ParserState.ANSWERING
    skip_whitespace = capabilities.reasoning is not None and state is not ParserState.ANSWERING
    if prompt.prefill and state is not ParserState.REASONING:
        state = ParserState.ANSWERING if body.must_call else ParserState.TEXT
    return OutputConfig(
        model.vocabulary,
        parser_vocabulary,
        OutputParser(
            state, reasoning, tool_set, skip_whitespace=skip_whitespace, verbatim=has_format
        ),
        bias,
        body.choice_count,
        calls=calls,
        must_call=body.must_call,
        max_reasoning_tokens=body.max_reasoning_tokens,
        banned_texts=_banned_texts(body, capabilities, model.vocabulary),
    )


def _compile_tools(
    body: ChatCompletionRequest,
    model: GenerativeModel,
    capabilities: TemplateCapabilities,
    parser_vocabulary: ParserVocabulary,
) -> tuple[ToolSet, CompiledGrammar]:
    """Compile the strictest form of the tools' schemas that llguidance can enforce."""
    tools = enumerate(body.tools)
    syntax = capabilities.calls or HERMES
    params = {tool.function.name: f"tools[{at}].function.parameters" for at, tool in tools}
    parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)

    def build(schemas: dict[str, Schema]) -> tuple[ToolSet, GrammarSource]:
        tool_set = ToolSet(
            syntax, schemas, parallel=parallel, python_types=capabilities.python_types
        )
        return tool_set, calls_source(
            tool_set, params, escapes_unicode=capabilities.escapes_unicode
        )

    def is_enforceable(name: str, schema: Schema) -> bool:
        try:
            return is_valid(build({name: schema})[1])
        except InvalidRequestError:
            return False

    functions, tagged = body.callable_functions, not syntax.has_json_arguments
    for schemas in schema_candidates(functions, params, is_enforceable, tagged=tagged):
        with suppress(InvalidRequestError):
            tool_set, source = build(schemas)
            if grammar := model.grammar_compiler.try_compile(source, parser_vocabulary):
                return tool_set, grammar
    tool_set, source = build(schemas)  # This call or the next raises an error that names the cause.
    return tool_set, model.grammar_compiler.compile(source, parser_vocabulary)


def _banned_texts(
    body: ChatCompletionRequest, capabilities: TemplateCapabilities, vocabulary: Vocabulary
) -> tuple[bytes, ...]:
    """Return the strings that start a tool call, if `tool_choice` is "none".

    A marker is not banned if the model was not trained on it and the chat has no calls, because it
    is then ordinary text.
    """
    if body.tool_choice != "none":
        return ()
    triggers = (capabilities.calls or HERMES).triggers
    knows_calls = capabilities.calls or any(message.tool_calls for message in body.messages)
    return tuple(each.encode() for each in triggers if knows_calls or each in vocabulary.specials)
