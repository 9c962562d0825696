"""The cores and memory that this process may use, container limits included."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_SAMPLE_SECONDS = 0.25
_TOLERATED_LOAD = 0.35  # A core counts as free until other programs use this fraction of it.

background_children: set[object] = set()
"""The worker's running child processes that lower their own priority."""


def usable_cores() -> int:
    """Count physical cores. llama.cpp's threads spin-wait, so one thread too many is far slower."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_read(Path(siblings.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    quotas = [_read(group / "cpu.max").split() for group in _own_cgroups()]
    quotas.append([_read(_CGROUPS / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")])
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(cores, 1)


class _SpareTime:
    """Adds up the CPU time that this process has used, or could have had."""

    def __init__(self) -> None:
        self._nice_seconds = self._last_nice = 0.0

    def __call__(self) -> float:
        times = psutil.cpu_times(percpu=True)
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        if allowed and allowed[-1] < len(times):
            times = [times[cpu] for cpu in allowed]
        idle, iowait, steal, nice = (
            float(sum(getattr(each, kind, 0.0) for each in times))
            for kind in ("idle", "iowait", "steal", "nice")
        )
        # The worker's own imports give way to it. Another program of a low priority may not, since
        # Linux weighs priorities only within one session or cgroup.
        if background_children and psutil.Process().nice() <= 0:
            self._nice_seconds += nice - self._last_nice
        self._last_nice = nice
        return time.process_time() + idle + iowait + steal + self._nice_seconds


class FreeCores:
    """Measures how many cores other programs leave free.

    One llama.cpp thread without a core of its own can make a step 70 times slower.
    """

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        spare_seconds: Callable[[], float] | None = None,
    ) -> None:
        self._clock, self._spare_seconds = clock, spare_seconds or _SpareTime()
        self._count = os.cpu_count() or 1
        self._sampled_at, self._spare = clock(), self._spare_seconds()

    def count(self, *, was_idle: bool) -> int:
        """Count the free cores.

        With `was_idle`, the count cannot fall, because load during this process's idle time is
        ignored.
        """
        elapsed = self._clock() - self._sampled_at
        if was_idle or elapsed >= _SAMPLE_SECONDS:
            spare = self._spare_seconds()
            if elapsed >= _SAMPLE_SECONDS:
                free = int((spare - self._spare) / elapsed + _TOLERATED_LOAD)
                self._count = max(free, self._count if was_idle else 1)
            self._sampled_at, self._spare = self._sampled_at + elapsed, spare
        return self._count


def available_memory() -> int:
    """The bytes that can be allocated without swapping. The page cache counts as free."""
    free: int = psutil.virtual_memory().available
    groups = [(group, "memory.max", "anon") for group in _own_cgroups()]
    groups.append((_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"))
    for group, limit_file, used_key in groups:
        if (limit := _read(group / limit_file)).isdigit():
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            free = min(free, int(limit) - int(stats.get(used_key, 0)))
    return free


def out_of_memory_kills() -> int:
    """Count the processes that Linux's OOM killer has ended, in this cgroup if it has a counter."""
    for path in (*(group / "memory.events" for group in _own_cgroups()), Path("/proc/vmstat")):
        counters = dict(line.split() for line in _read(path).splitlines())
        if "oom_kill" in counters:
            return int(counters["oom_kill"])
    return 0


def other_threads_sleep() -> bool:
    """Whether no other thread of this process runs, or waits for a core or a disk. Linux only."""
    tasks = Path("/proc/self/task").glob("*")
    others = (each for each in tasks if each.name != str(threading.get_native_id()))
    return {_read(each / "stat").rpartition(") ")[2][:1] for each in others} == {"S"}


def _own_cgroups() -> Iterator[Path]:
    """Yield the folders of this process's cgroup (v2) and of its ancestors."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (_CGROUPS / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
