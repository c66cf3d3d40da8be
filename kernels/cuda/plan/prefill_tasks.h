/* A GEMM step's prefill tasks: those of prompt chunks and of shared prefixes, split along the keys where SMs
 * would otherwise be idle. */
#ifndef TOKAMAK_KERNELS_CUDA_PLAN_PREFILL_TASKS_H
#define TOKAMAK_KERNELS_CUDA_PLAN_PREFILL_TASKS_H

#include "kernels/cuda/plan/attention_chunk.h"
#include "kernels/cuda/plan/step_metadata.h"

struct prefill_planner;

struct prefill_planner *prefill_planner_create(const struct lowered *lowered,
                                               const struct backend_options *options);
void prefill_planner_destroy(struct prefill_planner *planner);

/* Appends the tasks and the merges to the metadata buffer, and gives the chunks their merge slots. A decode's
 * own keys get its last slot. */
void prefill_plan_tasks(struct prefill_planner *planner, const struct device_attention *attention,
                        struct attention_chunk *chunks, uint32_t chunk_count, struct attention_plan *plan,
                        struct step_metadata *metadata);

#endif
