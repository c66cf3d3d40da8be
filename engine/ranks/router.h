/* Routes a request to the TP group that has most of its prompt cached, unless that group is overloaded. The
 * pools belong to other threads, so the router estimates their contents from the prompts that it routed. One
 * thread. */
#ifndef TOKAMAK_ENGINE_RANKS_ROUTER_H
#define TOKAMAK_ENGINE_RANKS_ROUTER_H

#include "scheduler/request.h"

struct router_config {
    uint32_t dp_size, slot_count, page_tokens;
    uint32_t page_counts[PROGRAM_MAX_RANKS];
    bool prefix_caching;
};

struct router;

struct router *router_create(const struct router_config *config);
void router_destroy(struct router *router);
/* Returns a dp_rank. The request counts towards that group's load until router_release_request. */
uint32_t router_assign_request(struct router *router, const struct engine_request *request);
void router_release_request(struct router *router, uint32_t dp_rank, const struct engine_request *request);

#endif
