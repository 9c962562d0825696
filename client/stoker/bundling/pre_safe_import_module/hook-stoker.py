"""Keeps out the large packages that Stoker's libraries have optional glue for.

An app that imports one of them itself still gets it.
"""

from typing import Any

# `backports` and `tomli` are for older Pythons, and PyInstaller would take them from setuptools.
_UNUSED_BY = {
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
    """The public way is a hook for each library, but that would displace the one that it has."""
    graph = api.module_graph
    if not (usual := getattr(graph, "_find_all_excluded_imports", None)):
        return  # The bundle is larger, and still works.
    unused = {each: names.split() for key, names in _UNUSED_BY.items() for each in key.split()}

    def excluded_from(module: str) -> set[str]:
        return {*usual(module), *unused.get(module.partition(".")[0], ())}

    graph._find_all_excluded_imports = excluded_from
