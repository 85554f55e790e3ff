"""A container's limit on processor time, as the kernel shows it in /proc and /sys."""

import os
import shutil
import subprocess

import pytest

from tests.bench import command
from vendimia.parallel import cpu_limit

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n0::/"
MOUNTING = ("unshare", "--map-root-user", "--mount")
THREADS = """
from vendimia.parallel import cores
import numpy, pyarrow, threadpoolctl, torch
pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
print({cores(), torch.get_num_threads(), pyarrow.cpu_count(), *pools})
"""


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b/c", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "800000 100000"}, 3),
        (V1, version_1("cpu", 100000), 2),
        (V1, version_1("cpu", -1) | version_1("cpu/docker/a:b", 200000), 4),
        (V1, version_1("cpu", -1) | version_1("cpu/other", 50000), None),
        (None, {}, None),
    ],
)
def test_the_limit_is_the_lowest_of_the_processs_group_and_those_above(tmp_path, groups, files, limit):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cpu_limit(tmp_path) == limit


def test_under_a_limit_of_one_core_each_library_starts_one_thread(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*MOUNTING, "true"]).returncode or os.cpu_count() == 1:
        pytest.skip("needs mount namespaces and two cores")
    (tmp_path / "cpu").mkdir()
    for name, text in ({"cpu.max": "50000 50000"} | version_1("cpu", 50000)).items():
        (tmp_path / name).write_text(str(text))
    script = 'mount --bind "$0" /sys/fs/cgroup && unset OMP_NUM_THREADS && python -c "$1"'
    assert command(*MOUNTING, "sh", "-c", script, tmp_path, THREADS).stdout == "{1}\n"
