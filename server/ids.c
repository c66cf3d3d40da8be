/* A randomly seeded per-thread counter passed through a mixing function: no lock, one system call per
 * thread. */
#include "server/ids.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "base/clock.h"
#include "kernels/sampling.h"

uint64_t ids_generate_random(void)
{
    static thread_local uint64_t counter;
    if (!counter && getrandom(&counter, sizeof counter, GRND_NONBLOCK) != sizeof counter)
        counter = sampling_mix_bits(clock_get_ns()) ^ (uintptr_t)&counter;
    return sampling_mix_bits(++counter);
}

void ids_generate_string(char id[IDS_BYTES], const char *prefix)
{
    snprintf(id, IDS_BYTES, "%.15s%016" PRIx64 "%016" PRIx64, prefix, ids_generate_random(),
             ids_generate_random());
}
