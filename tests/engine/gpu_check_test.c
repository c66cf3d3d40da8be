#include "engine/gpu_check.h"

#include <criterion/criterion.h>
#include <string.h>

Test(gpu_check, too_little_shared_memory_is_an_error_with_a_remedy)
{
    struct error error;
    cr_assert(gpu_check_shared_memory("/tmp", 1, &error), "%s", error.message);
    cr_assert_not(gpu_check_shared_memory("/tmp", 1000000000, &error));
    cr_assert(strstr(error.message, "33000000000 MiB of /tmp") && strstr(error.message, "--shm-size"), "%s",
              error.message);
    cr_assert_not(gpu_check_shared_memory("/dev/null/absent", 2, &error));
    cr_assert(strstr(error.message, "NCCL needs /dev/null/absent"), "%s", error.message);
}
