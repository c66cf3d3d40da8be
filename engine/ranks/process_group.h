/* The daemon's side of a process group: each TP group is a back end for one engine thread, and their steps
 * are combined into synchronized steps. Such a back end never reports a failure: its steps do not complete,
 * and the supervisor, which can tell the failed rank from those that wait for it, reports it. */
#ifndef TOKAMAK_ENGINE_RANKS_PROCESS_GROUP_H
#define TOKAMAK_ENGINE_RANKS_PROCESS_GROUP_H

#include "engine/ranks/control_block.h"

struct process_group;

/* The group's ranks must be ready. With `experts_are_sliced` all ranks of a TP group read the same experts.
 */
struct process_group *process_group_create(struct control_block *control, uint32_t index,
                                           bool experts_are_sliced);
void process_group_destroy(struct process_group *process_group);
/* Lives as long as the process group. It has neither destroy nor expert_counts. */
struct backend *process_group_get_backend(struct process_group *process_group, uint32_t dp_rank);

#endif
