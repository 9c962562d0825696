"""A vocabulary in which the control tokens that a parser reads are ordinary text."""

import re

from stoker_engine.backend.vocabulary import Vocabulary


class Alphabet:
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
