/* A model served by several processes, one for each rank. The daemon runs none of it and holds no GPU. */
#ifndef TOKAMAK_ENGINE_RANKS_RANKS_H
#define TOKAMAK_ENGINE_RANKS_RANKS_H

#include "engine/ranks/control_block.h"

struct ranks;

/* Returns when every rank has loaded its shard of `unsharded`, or nullptr with none left running. The
 * progress callback of setup->options is called meanwhile. The calling thread must outlive the ranks. */
[[nodiscard]] struct ranks *ranks_start(const struct rank_setup *setup, const struct program *unsharded,
                                        struct error *error);
/* Starts a thread that, if a rank dies, fails or stalls, kills them all and calls `on_failure`, once. */
[[nodiscard]] bool ranks_watch(struct ranks *ranks,
                               void (*on_failure)(void *context, const struct error *failure), void *context,
                               struct error *error);
/* Call when no back end is in use any more. `on_failure` is not called after it returns. */
void ranks_stop(struct ranks *ranks);

/* See process_group.h. */
struct backend *ranks_get_backend(struct ranks *ranks, uint32_t dp_rank);
/* [layer][expert], added up over the ranks and at most a second old. Any thread. */
void ranks_get_expert_counts(const struct ranks *ranks, uint64_t *counts);

#endif
