"""Explains a name that is no model's, and suggests the stored models that it may mean."""

import difflib
import re

from stoker_protocol.errors import ModelNotFoundError

_MAX_SUGGESTIONS, _MAX_COMPARED_LENGTH = 5, 200
_EXAMPLE = "bartowski/Llama-3.2-1B-Instruct-GGUF:Q4_K_M"
_OLLAMA_NAME = re.compile(r"[a-z][\w.-]+:(?:latest|[\w.-]*\d[bm]\b[\w.-]*)")


def unknown_name_error(name: str, stored: list[str]) -> ModelNotFoundError:
    if suggestions := _similar_ids(name[:_MAX_COMPARED_LENGTH], stored)[:_MAX_SUGGESTIONS]:
        advice = f"Did you mean {' or '.join(f'`{each}`' for each in suggestions)}?"
    elif _OLLAMA_NAME.fullmatch(name):
        advice = (
            "That is a name in Ollama's library, and Stoker downloads from Hugging Face. Give an"
            f" `owner/repo[:QUANT]` from there, such as `{_EXAMPLE}`."
        )
    else:
        advice = (
            f"Give a Hugging Face `owner/repo[:QUANT]` such as `{_EXAMPLE}`, the URL of a .gguf"
            " file on Hugging Face, a .gguf file, a checkpoint folder or a catalogue id."
        )
    return ModelNotFoundError(f"There is no model {name!r}. {advice}", suggestions=suggestions)


def _similar_ids(name: str, ids: list[str]) -> list[str]:
    """The ids that have every word of the name, or else those that it seems to misspell."""
    words = [_letters(word) for word in re.split(r"[-:/\s]", name.removesuffix(":latest"))]
    # Of a checkpoint's path, as of a repository, only the last two parts name the model.
    tails = {each: _letters("".join(re.split(r"[/\\]", each)[-2:])) for each in ids}
    if any(words) and (found := [e for e in ids if all(word in tails[e] for word in words)]):
        return found
    names = {each: _letters(re.split(r"[/\\]", each)[-1].partition(":")[0]) for each in ids}
    close = difflib.get_close_matches(_letters(name.partition(":")[0]), names.values(), cutoff=0.85)
    return [each for each in ids if names[each] in close]


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())
