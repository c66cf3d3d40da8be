/* Reads /proc and both versions of cgroups. A limit on any ancestor of the process's cgroup applies to it
 * too. A file that is absent, or says "max", "unlimited" or -1, sets no limit. */
#include "base/machine.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static FILE *open_in_directory(const char *directory, const char *name)
{
    char path[PATH_MAX];
    int size = snprintf(path, sizeof path, "%s/%s", directory, name);
    return size > 0 && (size_t)size < sizeof path ? fopen(path, "re") : nullptr;
}

/* The number after `key` on the first line that starts with it, past `skip_count` others; else
 * `default_value`. */
static double read_number(const char *directory, const char *name, const char *key, int skip_count,
                          double default_value)
{
    FILE *file = open_in_directory(directory, name);
    if (!file)
        return default_value;
    double number = -1;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *start = nullptr, *end = line + strlen(key);
        for (int i = 0; i <= skip_count; i++) {
            start = end;
            number = strtod(start, &end);
        }
        if (end == start)
            number = -1;
        break;
    }
    fclose(file);
    return number < 0 ? default_value : number;
}

/* The page cache counts as usage, but is reclaimable. */
static double get_memory_headroom(const char *directory)
{
    double unified = read_number(directory, "memory.max", "", 0, INFINITY) -
                     read_number(directory, "memory.current", "", 0, 0) +
                     read_number(directory, "memory.stat", "active_file ", 0, 0) +
                     read_number(directory, "memory.stat", "inactive_file ", 0, 0);
    double legacy = read_number(directory, "memory.limit_in_bytes", "", 0, INFINITY) -
                    read_number(directory, "memory.usage_in_bytes", "", 0, 0) +
                    read_number(directory, "memory.stat", "total_active_file ", 0, 0) +
                    read_number(directory, "memory.stat", "total_inactive_file ", 0, 0);
    return fmin(unified, legacy);
}

static double get_cpu_quota(const char *directory)
{
    double unified =
        read_number(directory, "cpu.max", "", 0, INFINITY) / read_number(directory, "cpu.max", "", 1, 1);
    double legacy = read_number(directory, "cpu.cfs_quota_us", "", 0, INFINITY) /
                    read_number(directory, "cpu.cfs_period_us", "", 0, 1);
    return fmin(unified, legacy);
}

static double get_min_cgroup_limit(const char *root, double (*get_limit)(const char *directory))
{
    double min_limit = INFINITY;
    FILE *file = open_in_directory(root, "proc/self/cgroup");
    if (!file)
        return min_limit;
    char line[1024], directory[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* number:controllers:path */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *path = controllers ? strchr(++controllers, ':') : nullptr;
        if (!path)
            continue;
        *path++ = '\0';
        for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
            *end = '\0';
            snprintf(directory, sizeof directory, "%s/sys/fs/cgroup/%s%s", root, controllers, path);
            min_limit = fmin(min_limit, get_limit(directory));
        }
    }
    fclose(file);
    return min_limit;
}

/* `limit_name` is a row of /proc/self/limits, and `usage_name` the row of /proc/self/status that it bounds.
 */
static double get_rlimit_headroom(const char *root, const char *limit_name, const char *usage_name)
{
    return read_number(root, "proc/self/limits", limit_name, 0, INFINITY) -
           1024 * read_number(root, "proc/self/status", usage_name, 0, 0);
}

uint64_t machine_get_available_bytes(const char *root)
{
    double installed_kib = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE) / 1024;
    double available = 1024 * read_number(root, "proc/meminfo", "MemAvailable:", 0, installed_kib);
    available = fmin(available, get_rlimit_headroom(root, "Max address space", "VmSize:"));
    available = fmin(available, get_rlimit_headroom(root, "Max data size", "VmData:"));
    return (uint64_t)fmax(0, fmin(available, get_min_cgroup_limit(root, get_memory_headroom)));
}

uint32_t machine_get_core_count(const char *root)
{
    cpu_set_t allowed, cores;
    double count = (double)sysconf(_SC_NPROCESSORS_ONLN);
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
        CPU_ZERO(&cores);
        for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
            if (!CPU_ISSET(cpu, &allowed))
                continue;
            /* A core is identified by its first hardware thread. */
            char name[80];
            snprintf(name, sizeof name, "sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
            int core = (int)read_number(root, name, "", 0, cpu);
            CPU_SET(core, &cores);
        }
        count = CPU_COUNT(&cores);
    }
    return (uint32_t)fmax(1, fmin(count, floor(get_min_cgroup_limit(root, get_cpu_quota))));
}
