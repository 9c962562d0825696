"""The hooks that make `spawn()` work in a PyInstaller bundle. Only PyInstaller imports this."""

import os


def hook_folders() -> list[str]:
    return [os.path.dirname(__file__)]
