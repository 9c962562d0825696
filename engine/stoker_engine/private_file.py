"""Writes a file that only this user can read, and that no one sees half of."""

import os
from collections.abc import Iterable
from pathlib import Path


def write_private(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        with open(partial, "wb", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
