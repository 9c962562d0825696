"""Reads and writes CURVE keys as ZeroMQ certificates: public NAME.key, and NAME.key_secret.

`zmq.auth.load_certificate` is not used: it cannot read a UTF-16 file, or the format version.
"""

import os
import re
from functools import partial
from pathlib import Path

import zmq

from stoker.config import normalize
from stoker.config.paths import StrPath, absolute
from stoker_protocol.errors import ConfigError

FORMAT_VERSION = 1

_Z85 = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"


def generate(name: Path) -> tuple[Path, Path]:
    """Write a new key pair, and return the paths of the public and the secret file."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    text = f'metadata\n    stoker-format = {FORMAT_VERSION}\ncurve\n    public-key = "{public}"\n'
    public_path, secret_path = Path(f"{name}.key"), Path(f"{name}.key_secret")
    for path in (public_path, secret_path):
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists already. Remove it, or choose another name.")
    try:
        name.parent.mkdir(parents=True, exist_ok=True)
        with open(secret_path, "x", opener=partial(os.open, mode=0o600)) as file:
            file.write(f'{text}    secret-key = "{secret}"\n')
        public_path.write_text(text)
    except OSError as cause:
        raise ConfigError(f"Cannot write {cause.filename}: {cause.strerror}") from None
    return public_path, secret_path


def read_secret(source: StrPath) -> str:
    return _read_key(source, "secret")


def read_public(source: StrPath) -> str:
    return _read_key(source, "public")


def read_allowed(source: StrPath) -> list[str]:
    """Return one public key, or for a folder the keys of all its `.key` files."""
    if os.path.isdir(folder := absolute(source)):
        return [read_public(file) for file in sorted(folder.glob("*.key"))]
    return [read_public(source)]


def is_key(text: StrPath) -> bool:
    """Whether the text is a literal Z85 key, and not the path of a key file."""
    if not isinstance(text, str) or text.endswith((".key", ".key_secret")):
        return False
    return re.fullmatch(_Z85, text) is not None and not os.path.exists(text)


def _read_key(source: StrPath, kind: str) -> str:
    if is_key(source):
        return _validate_key(str(source), f"The {kind} key")
    try:
        text = normalize.decode_text(absolute(source).read_bytes())
    except UnicodeDecodeError:
        text = ""
    except OSError as cause:
        raise ConfigError(f"Cannot read the key file {source}: {cause.strerror}") from None
    version = re.search(r"stoker-format\s*=\s*(\d+)", text)
    if version and int(version[1]) > FORMAT_VERSION:
        raise ConfigError(f"{source} was written by a newer Stoker. Upgrade to use it.")
    if (found := re.search(rf"^\s*{kind}-key\s*=\s*[\"']({_Z85})[\"']", text, re.M)) is None:
        hint = "Give the .key_secret file" if kind == "secret" else "`stoker keygen` makes one"
        raise ConfigError(f"{source} holds no {kind} key. {hint}.")
    return _validate_key(found[1], f"The key in {source}")


def _validate_key(key: str, label: str) -> str:
    try:
        zmq.curve_public(key.encode())
    except zmq.ZMQError:
        raise ConfigError(f"{label} is damaged") from None
    return key
