"""The cores and memory that this process may use, container limits included."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_LOOK_EVERY = 0.25
_TOLERATED = 0.35  # The part of a core that other programs may take before it is given up.


def usable_cores() -> int:
    """Physical cores: llama.cpp's threads spin on each other, so one too many is far slower."""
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


class FreeCores:
    """The cores that other programs leave. One thread without a core can slow a step 70 times."""

    def __init__(self) -> None:
        self._count = os.cpu_count() or 1
        self._looked_at, self._spare = time.monotonic(), _spare_seconds()

    def count(self, *, was_idle: bool) -> int:
        """What others did while this process rested is no reason to give up a core now."""
        elapsed = time.monotonic() - self._looked_at
        if was_idle or elapsed >= _LOOK_EVERY:
            spare = _spare_seconds()
            if elapsed >= _LOOK_EVERY:
                free = int((spare - self._spare) / elapsed + _TOLERATED)
                self._count = max(free, self._count if was_idle else 1)
            self._looked_at, self._spare = self._looked_at + elapsed, spare
        return self._count


def _spare_seconds() -> float:
    """CPU time so far that was this process's, or that no other program on this machine wanted."""
    times = psutil.cpu_times(percpu=True)
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if allowed and allowed[-1] < len(times):
        times = [times[cpu] for cpu in allowed]
    unused = (getattr(each, kind, 0.0) for each in times for kind in ("idle", "iowait", "steal"))
    return time.process_time() + sum(unused)


def available_memory() -> int:
    """Bytes that can be had without swapping. The page cache counts as free."""
    free: int = psutil.virtual_memory().available
    groups = [(group, "memory.max", "anon") for group in _own_cgroups()]
    groups.append((_CGROUPS / "memory", "memory.limit_in_bytes", "total_rss"))
    for group, limit_file, used_key in groups:
        if (limit := _read(group / limit_file)).isdigit():
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            free = min(free, int(limit) - int(stats.get(used_key, 0)))
    return free


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for lack of memory, in this cgroup if it counts them."""
    for path in (*(group / "memory.events" for group in _own_cgroups()), Path("/proc/vmstat")):
        counters = dict(line.split() for line in _read(path).splitlines())
        if "oom_kill" in counters:
            return int(counters["oom_kill"])
    return 0


def _own_cgroups() -> Iterator[Path]:
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        if line.startswith("0::/"):
            own = Path(line.removeprefix("0::/"))
            yield from (_CGROUPS / group for group in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
