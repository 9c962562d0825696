"""Moves a mapped model's files into huge pages of the page cache, on Linux.

Each token reads all the weights, so with small pages a CPU spends several percent of its time on
TLB misses. The huge pages stay in the page cache, so later loads and other workers get them too.
"""

import ctypes
import errno
import mmap
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 * 2**20


def collapse_files(paths: Sequence[Path]) -> Iterator[bool]:
    """Copy one huge page for each item that is taken, which takes about a millisecond.

    It ends at the first refusal: many kernels and file systems cannot do this at all.
    """
    if platform.system() != "Linux":
        return
    madvise = ctypes.CDLL(None, use_errno=True).madvise  # Python's own keeps the GIL.
    with suppress(OSError, ValueError):  # The file has been removed or replaced.
        for path in paths:
            for offset in range(0, path.stat().st_size - _HUGE_PAGE + 1, _HUGE_PAGE):
                with path.open("rb") as file:
                    page = mmap.mmap(
                        file.fileno(), _HUGE_PAGE, access=mmap.ACCESS_READ, offset=offset
                    )
                with page:
                    address = ctypes.c_void_p(np.frombuffer(page).ctypes.data)
                    failed = madvise(address, ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
                if failed and ctypes.get_errno() != errno.EAGAIN:  # Only this page is busy.
                    return
                yield True
