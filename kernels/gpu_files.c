#include "kernels/gpu_files.h"

#include <glob.h>
#include <stddef.h>

static bool has_matching_path(const char *pattern)
{
    glob_t matches;
    bool found = glob(pattern, GLOB_NOSORT, nullptr, &matches) == 0;
    globfree(&matches);
    return found;
}

/* WSL has no device file for a GPU, only the driver's library. */
bool gpu_files_exist(void)
{
    return has_matching_path("/dev/nvidia[0-9]*") || has_matching_path("/proc/driver/nvidia/gpus/*") ||
           has_matching_path("/usr/lib/wsl/lib/libcuda.so*");
}
