/* The memory budget of all responses, from generation until the kernel has accepted their last byte. Jobs
 * reserve what they expect to need, and connections are charged for their unsent output. Event loop only. */
#ifndef TOKAMAK_SERVER_HTTP_BUDGET_H
#define TOKAMAK_SERVER_HTTP_BUDGET_H

#include <stdint.h>

struct response_budget {
    uint64_t limit_bytes, used_bytes;
};

/* Replaces one holder's share, *held_bytes, with size_bytes, without checking the limit. */
static inline void response_budget_set_share(struct response_budget *budget, uint64_t *held_bytes,
                                             uint64_t size_bytes)
{
    budget->used_bytes += size_bytes - *held_bytes;
    *held_bytes = size_bytes;
}

#endif
