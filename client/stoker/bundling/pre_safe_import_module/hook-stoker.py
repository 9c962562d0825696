"""Excludes the large packages that Stoker's dependencies import only for optional features.

An app that imports one of them itself still gets it.
"""

from typing import Any

# `backports` and `tomli` are for older Pythons, and PyInstaller would take them from setuptools.
_OPTIONAL_IMPORTS = {
    "anyio": "_pytest trio",
    "fsspec": "aiohttp backports dask distributed pandas panel pyarrow pytest requests yarl",
    "gguf": "mistral_common requests sentencepiece transformers",
    "httpcore httpcore2 httpx httpx2": "backports pygments rich trio",
    "huggingface_hub": "IPython fastai fastapi gradio mcp pydantic pytest tomli torch",
    "llama_cpp": "openai requests transformers",
    "msgspec": "tomli",
    "numpy": "charset_normalizer",
    "rich": "IPython ipywidgets",
    "tqdm": "IPython dask ipywidgets keras matplotlib pandas tensorflow",
    "truststore": "requests urllib3",
    "zmq": "cffi gevent tornado",
}


def pre_safe_import_module(api: Any) -> None:
    """Extend the module graph's exclusions.

    The public way is `excludedimports` in a hook for each library, but such a hook would replace
    the one that PyInstaller already has for that library.
    """
    graph = api.module_graph
    if not (original := getattr(graph, "_find_all_excluded_imports", None)):
        return  # Without this private method, the bundle is larger but still works.
    unused = {
        each: names.split() for key, names in _OPTIONAL_IMPORTS.items() for each in key.split()
    }

    def excluded_from(module: str) -> set[str]:
        return {*original(module), *unused.get(module.partition(".")[0], ())}

    graph._find_all_excluded_imports = excluded_from
