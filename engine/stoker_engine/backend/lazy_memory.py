"""Lets a KV cache in RAM take memory only as it fills, on Linux.

llama.cpp writes zeros over a new context's buffers, which makes gigabytes resident and takes most
of a load's time. Linux gives zeros for free in pages that were never touched. So this replaces the
`clear` function of ggml's CPU buffers, through the structs in ggml-backend-impl.h.
"""

import ctypes
import mmap
import sys
from ctypes import CFUNCTYPE, Structure, c_size_t, c_uint8, c_void_p
from functools import cache

from stoker_engine.backend.devices import call_ggml

_Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Free = CFUNCTYPE(None, c_void_p)
_Clear = CFUNCTYPE(None, c_void_p, c_uint8)
_MIN_LAZY_BYTES = 4 * 2**20
_MADV_DONTNEED, _MADV_NOHUGEPAGE = 4, 15


class _BufferType(Structure):
    """The start of the C struct `ggml_backend_buffer_type`."""

    _fields_ = (("get_name", c_void_p), ("alloc_buffer", c_void_p))


class _Buffer(Structure):
    """The start of the C struct `ggml_backend_buffer`."""

    _fields_ = (("free_buffer", c_void_p), ("others", c_void_p * 8), ("clear", c_void_p))


class LazyBuffers:
    """Wraps the CPU's large buffers for the life of the process. ggml calls it on any thread."""

    def __init__(self) -> None:
        self.allows_huge_pages = True
        """With huge pages, a KV cache's first token takes 4 MiB in every layer."""
        self._libc = ctypes.CDLL(None)
        self._cleared_pages: dict[int, tuple[int, int]] = {}
        """For each cleared buffer, the address and the size of its whole pages."""
        self._on_allocate = _Allocate(self._allocate)
        self._on_free, self._on_clear = _Free(self._free), _Clear(self._clear)
        buffer_type = _BufferType.from_address(call_ggml("ggml_backend_cpu_buffer_type", c_void_p))
        self._ggml_allocate = _Allocate(buffer_type.alloc_buffer)
        buffer_type.alloc_buffer = ctypes.cast(self._on_allocate, c_void_p)

    def untouched_bytes(self) -> int:
        """The memory that buffers will take as they fill, which Linux still reports as free."""
        pages = 0
        for start, size in list(self._cleared_pages.values()):
            resident = ctypes.create_string_buffer(size // mmap.PAGESIZE)
            self._libc.mincore(c_void_p(start), c_size_t(size), resident)
            pages += resident.raw.count(0)
        return pages * mmap.PAGESIZE

    def _allocate(self, buffer_type: int, size: int) -> int | None:
        address: int | None = self._ggml_allocate(buffer_type, size)
        if address and size >= _MIN_LAZY_BYTES:
            buffer = _Buffer.from_address(address)
            self._ggml_free = _Free(buffer.free_buffer)
            buffer.free_buffer = ctypes.cast(self._on_free, c_void_p)
            buffer.clear = ctypes.cast(self._on_clear, c_void_p)
        return address

    def _free(self, buffer: int) -> None:
        self._cleared_pages.pop(buffer, None)
        self._ggml_free(buffer)

    def _clear(self, buffer: int, value: int) -> None:
        base = call_ggml("ggml_backend_buffer_get_base", c_void_p, c_void_p(buffer))
        end = base + call_ggml("ggml_backend_buffer_get_size", c_size_t, c_void_p(buffer))
        start, stop = base + -base % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        pages = (c_void_p(start), c_size_t(stop - start))
        if value == 0 and self._libc.madvise(*pages, _MADV_DONTNEED) == 0:
            self._cleared_pages[buffer] = (start, stop - start)
            if not self.allows_huge_pages:
                self._libc.madvise(*pages, _MADV_NOHUGEPAGE)
            ctypes.memset(base, 0, start - base)
            ctypes.memset(stop, 0, end - stop)
        else:
            ctypes.memset(base, value, end - base)


@cache
def install_lazy_buffers() -> LazyBuffers | None:
    """Only Linux promises that a discarded page reads as zeros."""
    return LazyBuffers() if sys.platform == "linux" else None


def untouched_bytes() -> int:
    buffers = install_lazy_buffers()
    return buffers.untouched_bytes() if buffers else 0
