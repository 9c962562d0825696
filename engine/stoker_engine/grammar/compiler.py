"""Compiles and caches one model's grammars. It runs on the preparation threads."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.grammar.matcher import GrammarMatcher
from stoker_engine.grammar.sources import GrammarSource, json_grammar
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.formats import Schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_MAX_CACHED_GRAMMARS = 64
_MAX_CACHED_CHECKS = 1024
# llguidance follows references recursively, and a chain of a few thousand overflows a normal stack.
# This size is enough for the longest chain that fits in the largest allowed grammar.
_STACK_BYTES = 250 * 2**20
_stack_size_lock = threading.Lock()


class ParserVocabulary:
    """A view of a vocabulary in which the control tokens that a parser needs are plain text."""

    def __init__(self, vocabulary: Vocabulary, controls: frozenset[str]) -> None:
        self._vocabulary = vocabulary
        self._markers = {spelling: vocabulary.specials[spelling].id for spelling in controls}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self.marker_bytes = {token: spelling.encode() for spelling, token in self._markers.items()}

    def piece(self, token: int) -> bytes:
        return self.marker_bytes.get(token) or self._vocabulary.visible_piece(token)

    def encode(self, text: bytes) -> list[int]:
        tokens = []
        for part in filter(None, self._splitter.split(text.decode())):
            marker = self._markers.get(part)
            tokens += self._vocabulary.encode_exactly(part) if marker is None else [marker]
        return tokens


class CompiledGrammar:
    """A compiled grammar, from which each choice gets its own matcher."""

    def __init__(self, initial: "LLMatcher", tokenizer: "LLTokenizer", fast_forward: bool) -> None:
        self._initial, self._tokenizer, self._fast_forward = initial, tokenizer, fast_forward

    def matcher_after(self, text: bytes, choices: int = 1) -> GrammarMatcher | None:
        """Return a new matcher that has consumed `text`, or None if the grammar rejects it."""
        matcher = GrammarMatcher(
            self._initial.deep_copy(), self._tokenizer, choices, self._fast_forward
        )
        return matcher if matcher.accept_text(text) else None

    def after(self, text: bytes) -> "CompiledGrammar | None":
        """Return the grammar of what may follow `text`, or None if the grammar rejects it."""
        rest = CompiledGrammar(self._initial.deep_copy(), self._tokenizer, self._fast_forward)
        matcher = GrammarMatcher(rest._initial, self._tokenizer, 1, self._fast_forward)
        return rest if matcher.accept_text(text) else None


class GrammarCompiler:
    """One model's grammar compiler and its cache."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer_lock = threading.Lock()
        self._tokenizers: dict[ParserVocabulary, LLTokenizer] = {}
        self._compiled = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile)
        self._parser_vocabularies: dict[frozenset[str], ParserVocabulary] = {}

    def parser_vocabulary(self, *markers: str) -> ParserVocabulary:
        """Return the vocabulary view in which the control tokens in these markers are text."""
        vocabulary, joined = self._vocabulary, "\0".join(markers)
        controls = frozenset(
            spelling
            for spelling, token in vocabulary.specials.items()
            if token.control and spelling in joined and token.id not in vocabulary.end_ids
        )
        return self._parser_vocabularies.setdefault(
            controls, ParserVocabulary(vocabulary, controls)
        )

    def try_compile(
        self, source: GrammarSource, parser_vocabulary: ParserVocabulary
    ) -> CompiledGrammar | None:
        """Compile a grammar, or return None without the slow search for the error's location."""
        grammar = self._compiled(source.text, source.fast_forward, parser_vocabulary)
        return grammar if isinstance(grammar, CompiledGrammar) else None

    def compile(
        self, source: GrammarSource, parser_vocabulary: ParserVocabulary
    ) -> CompiledGrammar:
        """Compile a grammar, or raise an error that names the part of the request at fault."""
        grammar = self._compiled(source.text, source.fast_forward, parser_vocabulary)
        if isinstance(grammar, CompiledGrammar):
            return grammar
        tokenizer = self._tokenizer(parser_vocabulary)

        def error_for(text: bytes) -> str:
            return _error_of(_new_matcher(tokenizer, text))

        param, reason = _run_with_large_stack(lambda: source.locate_error(grammar, error_for))
        raise InvalidRequestError(f"`{param}` cannot be enforced: {reason}", param=param)

    def _compile(
        self, text: bytes, fast_forward: bool, parser_vocabulary: ParserVocabulary
    ) -> CompiledGrammar | str:
        tokenizer = self._tokenizer(parser_vocabulary)
        matcher = _run_with_large_stack(lambda: _new_matcher(tokenizer, text))
        return _error_of(matcher) or CompiledGrammar(matcher, tokenizer, fast_forward)

    def _tokenizer(self, view: ParserVocabulary) -> "LLTokenizer":
        with self._tokenizer_lock:
            if view not in self._tokenizers:
                self._tokenizers[view] = _build_tokenizer(self._vocabulary, view)
            return self._tokenizers[view]


def compiles(schema: Schema) -> bool:
    """Whether llguidance can enforce all of a schema. The result is the same for any model."""
    try:
        return is_valid(GrammarSource.of([json_grammar(schema)], "", {}))
    except InvalidRequestError:  # The schema is too large.
        return False


def is_valid(source: GrammarSource) -> bool:
    """Whether a grammar compiles. Unlike a compiler, this keeps only the verdict."""
    return _compiles(source.text)


@lru_cache(_MAX_CACHED_CHECKS)
def _compiles(text: bytes) -> bool:
    from llguidance import LLTokenizer

    return not _run_with_large_stack(lambda: _error_of(_new_matcher(LLTokenizer("byte"), text)))


def _build_tokenizer(vocabulary: Vocabulary, view: ParserVocabulary) -> "LLTokenizer":
    """Describe the vocabulary to llguidance.

    `llguidance.llamacpp` is not used because it would force a marker as several text tokens, where
    the model expects the marker's own token.
    """
    from llguidance import LLTokenizer, TokenizerWrapper

    if not vocabulary.end_ids:
        raise InvalidRequestError("This model has no end token, so it cannot finish a format")
    controls = {token.id for token in vocabulary.specials.values() if token.control}

    class TokenizerDescription:
        """The attributes that llguidance's `TokenizerWrapper` reads."""

        eos_token_id, bos_token_id = min(vocabulary.end_ids), None
        tokens = [vocabulary.piece(token, special=True) for token in range(vocabulary.size)]
        special_token_ids = sorted((controls | vocabulary.end_ids) - view.marker_bytes.keys())
        __call__ = staticmethod(view.encode)

    # This call holds the GIL. So does every other way to build an llguidance tokenizer.
    return LLTokenizer(
        TokenizerWrapper(TokenizerDescription()), eos_token=sorted(vocabulary.end_ids)
    )


def _new_matcher(tokenizer: "LLTokenizer", text: bytes) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, text.decode(), log_level=0, limits=limits)
    matcher.compute_bitmask()  # This detects a grammar that allows no answer at all.
    return matcher


def _error_of(matcher: "LLMatcher") -> str:
    """Return the matcher's error, or "". Warnings count, as they mean a dropped constraint."""
    text = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    text = " ".join(re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf.", text).split())
    return text if len(text) < 300 else f"{text[:150]} ... {text[-150:]}"


def _run_with_large_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_size_lock:
            previous = threading.stack_size(_STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(previous)
        return future.result()
