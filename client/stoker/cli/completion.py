"""Lets bash complete a word that it splits, such as `owner/repo:Q8_0` or `owner/repo@revision`."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import pairwise

from stoker.cli import terminal

_SEPARATORS = re.compile("[:=@]+")


@contextmanager
def whole_words() -> Iterator[None]:
    """Show typer the words as they were typed, and give bash only the part that it replaces."""
    if os.environ.get("_STOKER_COMPLETE") != "complete_bash":
        yield
        return
    # The installed script puts each of bash's words on a line.
    pieces = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
    words = _rejoined(pieces)
    if words != pieces:
        os.environ.update(COMP_WORDS="\n".join(words), COMP_CWORD=str(len(words) - 1))
    # bash replaces what follows the last separator, and an `@` along with it.
    kept = re.match(r".*([:=]|(?=@))", words[-1]) if not pieces[-1].endswith(words[-1]) else None
    output = io.StringIO()
    try:
        with redirect_stdout(output):
            yield
    finally:
        for candidate in output.getvalue().splitlines():
            terminal.say(candidate.removeprefix(kept[0] if kept else ""))


def _rejoined(pieces: list[str]) -> list[str]:
    """An empty piece is the cursor after a space, which begins a new word."""
    words = pieces[:1]
    for before, piece in pairwise(pieces):
        if piece and (_SEPARATORS.fullmatch(piece) or _SEPARATORS.fullmatch(before)):
            words[-1] += piece
        else:
            words.append(piece)
    return words
