"""A lock that says who keeps a worker at an endpoint, even between one worker and the next.

The system releases it when its holder dies, so it is never stale.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stoker_protocol.errors import ConfigError


@contextmanager
def owning(endpoint: str, role: str = "owner", seconds: float = 0) -> Iterator[bool]:
    """Yield whether this process has the role now. Only an endpoint with a path has roles."""
    from filelock import FileLock, Timeout

    scheme, _, path = endpoint.partition("://")
    if scheme not in ("ipc", "file") or path.startswith("@"):
        yield True
        return
    lock = FileLock(f"{path}.{role}", timeout=seconds, mode=0o600)
    try:
        Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        pass
    except OSError as cause:
        raise ConfigError(f"Cannot write to {cause.filename}: {cause.strerror}") from None
    try:
        yield lock.is_locked
    finally:
        lock.release()
