"""The cores and memory that this process may use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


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
