"""How a command that fails ends: with one line, and a code that a script can test."""

import os

import typer

from stoker_protocol import errors

FAILED = 1
BAD_INPUT = 2
NOT_FOUND = 3
NO_WORKER = 4
DENIED = 5
INTERRUPTED = 130
CLOSED_PIPE = 141

_UsageError = typer.BadParameter.__mro__[1]  # typer does not export it.
_CODES = {
    BAD_INPUT: (_UsageError, errors.InvalidRequestError, errors.ConfigError),
    NOT_FOUND: (errors.ModelNotFoundError, errors.StreamNotFoundError),
    NO_WORKER: (errors.WorkerUnavailableError,),
    DENIED: (errors.AccessDeniedError,),
}


def debugging() -> bool:
    return bool(os.environ.get("STOKER_DEBUG"))


def code_for(error: Exception) -> int:
    return next((code for code, kinds in _CODES.items() if isinstance(error, kinds)), FAILED)


def one_line(error: Exception) -> str:
    if isinstance(error, errors.WorkerUnavailableError) and (log := error.details.get("log")):
        text = f"{error.message.splitlines()[0]} It said: {log[-1]}. Try `stoker doctor`."
    elif isinstance(error, errors.StokerError | OSError):
        text = str(error)
    elif explain := getattr(error, "format_message", None):
        text = explain()
    else:
        text = f"Stoker has a fault: {error!r}. STOKER_DEBUG=1 shows where."
    return " ".join(text.splitlines())
