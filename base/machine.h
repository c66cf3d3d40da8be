/* What this process may use of the machine, container limits included. */
#ifndef TOKAMAK_BASE_MACHINE_H
#define TOKAMAK_BASE_MACHINE_H

#include <stdint.h>

/* `root` is put before /proc and /sys: "" for this machine. */

/* Memory that can be allocated without swapping or reaching a cgroup's limit or an rlimit. */
uint64_t machine_get_available_bytes(const char *root);
/* Physical cores that the process may run on, or its cgroup's quota if that is less. At least 1. */
uint32_t machine_get_core_count(const char *root);

#endif
