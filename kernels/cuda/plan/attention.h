/* Partitions a step's attention between the SMs. One plan serves every layer of an attention class. */
#ifndef TOKAMAK_KERNELS_CUDA_PLAN_ATTENTION_H
#define TOKAMAK_KERNELS_CUDA_PLAN_ATTENTION_H

#include "kernels/cuda/plan/attention_chunk.h"
#include "kernels/cuda/plan/step_metadata.h"

struct attention_planner;

struct attention_planner *attention_planner_create(const struct lowered *lowered,
                                                   const struct backend_options *options);
void attention_planner_destroy(struct attention_planner *planner);

/* Appends the tasks to the metadata buffer and fills in `plan`. Returns how many
 * split-KV partials the tasks store. */
uint32_t attention_plan_tasks(struct attention_planner *planner, const struct device_attention *attention,
                              struct attention_chunk *chunks, uint32_t chunk_count, enum entry entry,
                              struct attention_plan *plan, struct step_metadata *metadata);

#endif
