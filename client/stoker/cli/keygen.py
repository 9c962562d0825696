"""`stoker keygen`."""

from typing import Annotated

from typer import Argument

from stoker import keys, places
from stoker.cli import terminal


def keygen(
    name: Annotated[
        str, Argument(help="Writes NAME.key, to share, and NAME.key_secret.")
    ] = "stoker",
) -> None:
    """Make a key pair for a worker or a client on another machine."""
    public, secret = keys.generate(places.absolute(name))
    terminal.say(f"Public key: {public}\nSecret key: {secret}")
