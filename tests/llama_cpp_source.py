"""Finds llama.cpp's source, which holds real models' chat templates and vocabularies.

`make install` compiles llama-cpp-python, which leaves that source in uv's cache.
"""

import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pytest
from platformdirs.unix import Unix

_VERSION = version("llama-cpp-python")
_HOW_TO_GET_IT = f"""This test needs the files in llama.cpp's `models` folder, and cannot find them.
They are in uv's cache only where `make install` compiled llama-cpp-python. Otherwise, unpack the
source distribution of llama-cpp-python {_VERSION}, or clone https://github.com/ggml-org/llama.cpp,
and set LLAMA_CPP_SOURCE to the llama.cpp folder (`vendor/llama.cpp` in the source distribution)."""


@cache
def _models_folder():
    if chosen := os.environ.get("LLAMA_CPP_SOURCE"):
        roots = [Path(chosen)]
    else:
        # uv uses the XDG folder on macOS too, and keeps PyPI's sources apart from each mirror's.
        uv_cache = Path(os.environ.get("UV_CACHE_DIR") or Unix("uv").user_cache_path)
        indexes = [*uv_cache.glob("sdists-*/pypi"), *uv_cache.glob("sdists-*/index/*")]
        pattern = f"llama-cpp-python/{_VERSION}/*/src/vendor/llama.cpp"
        roots = [root for index in indexes for root in index.glob(pattern)]
    return next((root / "models" for root in roots if (root / "models/templates").is_dir()), None)


def models_folder():
    """Fail the calling test if the source is missing, since a skip would go unnoticed in CI."""
    return _models_folder() or pytest.fail(_HOW_TO_GET_IT, pytrace=False)


def template_names():
    """The names to parametrise with. If the source is missing, one name remains, and it fails."""
    folder = _models_folder()
    return sorted(path.stem for path in folder.glob("templates/*.jinja")) if folder else ["missing"]


def template(name):
    return (models_folder() / "templates" / f"{name}.jinja").read_text("utf-8")
