"""Compiles grammars for one model and keeps the latest. Runs on preparation threads.

A vocabulary in which the control tokens that a parser reads are ordinary text.
"""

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


class ParserVocabulary:
    def __init__(self, vocabulary: Vocabulary, controls: frozenset[str]) -> None:
        self._vocabulary = vocabulary
        self._markers = {spelling: vocabulary.specials[spelling].id for spelling in controls}
        self._splitter = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self.spelled = {token: spelling.encode() for spelling, token in self._markers.items()}

    def shown(self, token: int) -> bytes:
        return self.spelled.get(token) or self._vocabulary.visible_piece(token)

    def encode(self, text: bytes) -> list[int]:
        tokens = []
        for part in filter(None, self._splitter.split(text.decode())):
            marker = self._markers.get(part)
            tokens += self._vocabulary.encode_exactly(part) if marker is None else [marker]
        return tokens


if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_CACHED = 64
_CACHED_VERDICTS = 1024
# llguidance follows each reference by recursion, and a chain of a few thousand overflows an
# ordinary stack. This holds the longest chain that fits in a grammar of the largest size.
_STACK_BYTES = 250 * 2**20
_sizing_stacks = threading.Lock()


class CompiledGrammar:
    """A compiled grammar, from which each choice gets its own matcher."""

    def __init__(self, start: "LLMatcher", tokenizer: "LLTokenizer", forces: bool) -> None:
        self._start, self._tokenizer, self._forces = start, tokenizer, forces

    def after(self, text: bytes, choices: int = 1) -> GrammarMatcher | None:
        """A matcher of its own that has read this text, or None if the grammar forbids it."""
        matcher = GrammarMatcher(self._start.deep_copy(), self._tokenizer, choices, self._forces)
        return matcher if matcher.read(text) else None


class GrammarCompiler:
    """One model's grammar compiler and its cache."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._building = threading.Lock()
        self._tokenizers: dict[ParserVocabulary, LLTokenizer] = {}
        self._compiled = lru_cache(_CACHED)(self._compile)
        self._alphabets: dict[frozenset[str], ParserVocabulary] = {}

    def alphabet(self, *markers: str) -> ParserVocabulary:
        """The one that spells the control tokens in these markers."""
        vocabulary, written = self._vocabulary, "\0".join(markers)
        controls = frozenset(
            spelling
            for spelling, token in vocabulary.specials.items()
            if token.control and spelling in written and token.id not in vocabulary.end_ids
        )
        return self._alphabets.setdefault(controls, ParserVocabulary(vocabulary, controls))

    def try_compile(
        self, source: GrammarSource, alphabet: ParserVocabulary
    ) -> CompiledGrammar | None:
        """Spends no time on finding where a fault is."""
        grammar = self._compiled(source.text, source.forces, alphabet)
        return grammar if isinstance(grammar, CompiledGrammar) else None

    def compile(self, source: GrammarSource, alphabet: ParserVocabulary) -> CompiledGrammar:
        grammar = self._compiled(source.text, source.forces, alphabet)
        if isinstance(grammar, CompiledGrammar):
            return grammar
        tokenizer = self._tokenizer(alphabet)

        def complaint(text: bytes) -> str:
            return _complaint(_matcher(tokenizer, text))

        place, reason = _on_a_deep_stack(lambda: source.locate(grammar, complaint))
        raise InvalidRequestError(f"`{place}` cannot be enforced: {reason}", param=place)

    def _compile(
        self, text: bytes, forces: bool, alphabet: ParserVocabulary
    ) -> CompiledGrammar | str:
        tokenizer = self._tokenizer(alphabet)
        matcher = _on_a_deep_stack(lambda: _matcher(tokenizer, text))
        return _complaint(matcher) or CompiledGrammar(matcher, tokenizer, forces)

    def _tokenizer(self, alphabet: ParserVocabulary) -> "LLTokenizer":
        with self._building:
            if alphabet not in self._tokenizers:
                self._tokenizers[alphabet] = _build_tokenizer(self._vocabulary, alphabet)
            return self._tokenizers[alphabet]


def compiles(schema: Schema) -> bool:
    """Whether llguidance can enforce all of a schema, whatever the model."""
    try:
        return _compiles(GrammarSource.of([json_grammar(schema)], "", {}).text)
    except InvalidRequestError:  # It is too large.
        return False


@lru_cache(_CACHED_VERDICTS)
def _compiles(text: bytes) -> bool:
    from llguidance import LLTokenizer

    return not _on_a_deep_stack(lambda: _complaint(_matcher(LLTokenizer("byte"), text)))


def _build_tokenizer(vocabulary: Vocabulary, alphabet: ParserVocabulary) -> "LLTokenizer":
    """`llguidance.llamacpp` would spell out a forced marker, where the model expects its token."""
    from llguidance import LLTokenizer, TokenizerWrapper

    if not vocabulary.end_ids:
        raise InvalidRequestError("This model has no end token, so it cannot finish a format")
    controls = {token.id for token in vocabulary.specials.values() if token.control}

    class Described:
        eos_token_id, bos_token_id = min(vocabulary.end_ids), None
        tokens = [vocabulary.piece(token, special=True) for token in range(vocabulary.size)]
        special_token_ids = sorted((controls | vocabulary.end_ids) - alphabet.spelled.keys())
        __call__ = staticmethod(alphabet.encode)

    # This holds the GIL, as each of llguidance's ways to make a tokenizer does.
    return LLTokenizer(TokenizerWrapper(Described()), eos_token=sorted(vocabulary.end_ids))


def _matcher(tokenizer: "LLTokenizer", text: bytes) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, text.decode(), log_level=0, limits=limits)
    matcher.compute_bitmask()  # This finds a grammar that allows no answer at all.
    return matcher


def _complaint(matcher: "LLMatcher") -> str:
    """A warning means that a constraint was dropped."""
    text = matcher.get_error() or "; ".join(matcher.get_grammar_warnings())
    text = " ".join(re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf.", text).split())
    return text if len(text) < 300 else f"{text[:150]} ... {text[-150:]}"


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _sizing_stacks:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                outcome = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return outcome.result()
