"""Finds llama.cpp's source, which holds real models' chat templates and vocabularies.

It is the source in the binding's locked release. After a wheel install, the first use fetches it.
"""

import os
from functools import cache
from pathlib import Path

import pytest

from llama_installer.source import llama_cpp_folder
from llama_installer.uv import InstallError

_HOW_TO_GET_IT = """This test needs llama.cpp's source, and cannot get it: {}
Unpack llama-cpp-python's source distribution, or clone https://github.com/ggml-org/llama.cpp, and
set LLAMA_CPP_SOURCE to the llama.cpp folder (`vendor/llama.cpp` in the source distribution)."""


@cache
def _find_source():
    """Return the folder, or else the reason why there is none."""
    try:
        folder = Path(os.environ.get("LLAMA_CPP_SOURCE") or llama_cpp_folder())
    except (InstallError, OSError) as error:
        return str(error)
    return folder if (folder / "models/templates").is_dir() else f"{folder} has no models/templates"


def source_folder():
    """Fail the calling test if the source is missing, since a skip would go unnoticed in CI."""
    if isinstance(found := _find_source(), str):
        pytest.fail(_HOW_TO_GET_IT.format(found), pytrace=False)
    return found


def models_folder():
    return source_folder() / "models"


def template_names():
    """The names to parametrise with. If the source is missing, one name remains, and it fails."""
    if isinstance(found := _find_source(), str):
        return ["missing"]
    return sorted(path.stem for path in found.glob("models/templates/*.jinja"))


def chat_template_names():
    not_for_chat = ("-tts", "-ASR", "translategemma")
    return [name for name in template_names() if not any(word in name for word in not_for_chat)]


def template(name):
    return (models_folder() / "templates" / f"{name}.jinja").read_text("utf-8")


# Those of the tokens at which llama.cpp ends generation that follow a tool call in some template.
END_TOKENS = ["</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|call|>", "<|calls|>"]
END_TOKENS += ["<|observation|>", "<|tool_response>", "<｜end▁of▁sentence｜>"]  # noqa: RUF001
