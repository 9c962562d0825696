"""Adds the modules that Stoker runs as processes, which PyInstaller's import scan cannot find."""

from importlib.util import find_spec

hiddenimports = []
if find_spec("stoker_engine") and find_spec(
    "llama_cpp"
):  # Without them, the app can only be a client.
    hiddenimports += ["stoker_engine.__main__", "stoker.supervision.daemon"]
