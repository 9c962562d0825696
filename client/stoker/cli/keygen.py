"""`stoker keygen`."""

from typing import Annotated

from typer import Argument

from stoker.cli import terminal
from stoker.config import keys, paths


def keygen(
    name: Annotated[
        str, Argument(help="Writes NAME.key, to share, and NAME.key_secret.")
    ] = "stoker",
) -> None:
    """Make a key pair for a worker or a client on another machine."""
    public, secret = keys.generate(paths.absolute(name))
    terminal.say(f"Public key: {public}\nSecret key: {secret}")
