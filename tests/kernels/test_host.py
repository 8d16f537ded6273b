import os

import pytest

from draftline_kernels.host import free_memory, usable_cores

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/pods/ours",
    "sys/fs/cgroup/pods/cpu.max": "250000 100000",
    "sys/fs/cgroup/pods/ours/cpu.max": "max 100000",
    "sys/fs/cgroup/pods/memory.max": "max",
    "sys/fs/cgroup/pods/ours/memory.max": str(4 * GIB),
    "sys/fs/cgroup/pods/ours/memory.stat": f"anon {GIB // 2}\nfile {2 * GIB}\nshmem {GIB // 2}",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/hidden\n3:cpu,cpuacct:/hidden",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": str(3 * GIB),
    "sys/fs/cgroup/memory/memory.stat": f"cache 5\ntotal_rss {GIB}",
}


@pytest.mark.parametrize(("files", "cores", "memory"), [({}, 64, 100), (VERSION_2, 2, 3), (VERSION_1, 1, 2)])
def test_a_cgroup_limits_cores_and_memory(tmp_path, monkeypatch, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {100 * 2**20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (cores, memory * GIB)
