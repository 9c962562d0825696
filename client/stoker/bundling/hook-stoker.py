"""Adds the modules that Stoker starts as processes, and so never imports."""

from importlib.util import find_spec

hiddenimports = []
if find_spec("llama_cpp"):  # Without it, the app can only be a client.
    hiddenimports += ["stoker_engine.__main__", "stoker.supervision.daemon"]
