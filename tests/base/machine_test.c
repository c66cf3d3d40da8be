/* Memory and core limits, read from a fake /proc and /sys. */
#include "base/machine.h"

#include <criterion/criterion.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"

static char root[] = "/tmp/tokamak-machine-XXXXXX";

static void write_file(const char *name, const char *text)
{
    struct error error;
    char *path = file_join_path(root, name), *slash = strrchr(path, '/');
    *slash = '\0';
    cr_assert(file_create_directories(path, &error), "%s", error.message);
    *slash = '/';
    cr_assert(file_write(path, str_from(text), &error), "%s", error.message);
    free(path);
}

static void set_up(void)
{
    cr_assert(mkdtemp(root));
    write_file("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable:    8000 kB\n");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk_state)
{
    (void)status, (void)kind, (void)walk_state;
    return remove(path);
}

static void tear_down(void)
{
    nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

TestSuite(machine, .init = set_up, .fini = tear_down);

Test(machine, an_ancestors_limit_applies_and_the_page_cache_is_reclaimable)
{
    write_file("proc/self/cgroup", "0::/pod/container\n");
    write_file("sys/fs/cgroup/pod/container/memory.max", "max\n");
    write_file("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
    cr_expect_eq(machine_get_available_bytes(root), 8000 * 1024);
    cr_expect_geq(machine_get_core_count(root), machine_get_core_count(""));

    write_file("sys/fs/cgroup/pod/memory.max", "5000\n");
    write_file("sys/fs/cgroup/pod/memory.current", "4000\n");
    write_file("sys/fs/cgroup/pod/memory.stat", "anon 1\ninactive_file 300\nactive_file 20\n");
    write_file("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
    cr_expect_eq(machine_get_available_bytes(root), 1320);
    cr_expect_eq(machine_get_core_count(root), 1);
}

Test(machine, rlimits_apply_to_what_is_not_yet_mapped)
{
    write_file("proc/self/status", "VmSize:\t    3000 kB\nVmData:\t    1000 kB\n");
    write_file("proc/self/limits", "Max data size   unlimited  unlimited  bytes\n"
                                   "Max address space   5120000  unlimited  bytes\n");
    cr_expect_eq(machine_get_available_bytes(root), 2000 * 1024);
    write_file("proc/self/limits", "Max data size   2048000  4096000  bytes\n"
                                   "Max address space   unlimited  unlimited  bytes\n");
    cr_expect_eq(machine_get_available_bytes(root), 1000 * 1024);
}

Test(machine, version_1_cgroups_count_too)
{
    write_file("proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n");
    write_file("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
    write_file("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "20000\n");
    write_file("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    cr_expect_eq(machine_get_available_bytes(root), 6000);
    cr_expect_eq(machine_get_core_count(root), 1);
}
