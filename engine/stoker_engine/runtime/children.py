"""Starts the worker's child processes, which download, import and quantise models."""

import sys

import psutil

# When every core is busy, this leaves a child about a tenth of one.
_NICENESS = 10


def module_command(module: str) -> list[str]:
    """The command that runs a module as `__main__`. `stoker.bundling` must list it too."""
    # In a PyInstaller bundle, `sys.executable` is the app, whose hook takes a flag instead of -m.
    flag = getattr(sys, "stoker_module_flag", None)
    return [sys.executable, flag, module] if flag else [sys.executable, "-P", "-m", module]


def lower_priority() -> None:
    """Let running generations come before this process, and before those that it starts."""
    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        process.nice(max(process.nice(), _NICENESS))
