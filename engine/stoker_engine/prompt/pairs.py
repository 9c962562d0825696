"""Builds a reranker's input from a query and a document, in the layout that llama-server uses."""

import re
from collections.abc import Callable

from stoker_engine.backend.vocabulary import Vocabulary
from stoker_engine.prompt.special_tokens import SpecialTokenEscaper

PairEncoder = Callable[[str], list[int]]
"""Returns the tokens of one query together with the given document."""

_FIELD = re.compile(r"\{(query|document)\}")


class PairBuilder:
    """Tokenises one reranker's pairs. Special tokens in a query or a document are plain text."""

    def __init__(self, vocabulary: Vocabulary, template: str | None, document_offset: int) -> None:
        """`document_offset` is added to the ids of the document's tokens."""
        self._vocabulary, self._template, self._offset = vocabulary, template, document_offset
        self._escaper = SpecialTokenEscaper(vocabulary, template or "")

    def for_query(self, query: str) -> PairEncoder:
        if self._template:
            return self._with_template(self._template, query)
        return self._with_separators(query)

    def _with_template(self, template: str, query: str) -> PairEncoder:
        """The template is not Jinja. It is a text with `{query}` and `{document}` in it."""
        query = self._escaper.escape(query, from_model=False)

        def encode(document: str) -> list[int]:
            values = {"query": query, "document": self._escaper.escape(document, from_model=False)}
            return self._escaper.encode(_FIELD.sub(lambda field: values[field[1]], template))

        return encode

    def _with_separators(self, query: str) -> PairEncoder:
        vocabulary = self._vocabulary
        eos = vocabulary.sep if vocabulary.eos is None else vocabulary.eos
        end = _optional(eos, wanted=vocabulary.adds_eos)
        first = [
            *_optional(vocabulary.bos, wanted=vocabulary.adds_bos),
            *vocabulary.encode(query, parse_special=False),
            *end,
            *_optional(vocabulary.sep, wanted=vocabulary.adds_sep),
        ]

        def encode(document: str) -> list[int]:
            second = vocabulary.encode(document, parse_special=False) + end
            return first + [token + self._offset for token in second]

        return encode


def _optional(token: int | None, *, wanted: bool) -> list[int]:
    return [token] if wanted and token is not None else []
