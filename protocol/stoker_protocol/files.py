"""Writes a private file atomically, for the client and the worker."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_private(
    path: Path, parts: Iterable[bytes | memoryview], *, user_data: bool = False
) -> None:
    """Write a file that only this user can read. A reader sees the old file or the whole new one.

    Set `user_data` for a file that cannot be regenerated. It is then flushed to disk before it
    replaces the old file, and it keeps the old file's permissions.
    """
    descriptor, temporary = tempfile.mkstemp(".partial", "stoker-", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
            if user_data:
                file.flush()
                os.fsync(descriptor)
                with suppress(OSError):  # The file is new, or its file system has no permissions.
                    shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
