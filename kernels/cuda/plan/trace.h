/* The times at which each SM passed each op's marks, and their Perfetto (Chrome JSON) form. */
#ifndef TOKAMAK_KERNELS_CUDA_PLAN_TRACE_H
#define TOKAMAK_KERNELS_CUDA_PLAN_TRACE_H

#include <stdio.h>

#include "base/error.h"
#include "kernels/cuda/plan/lower.h"

struct trace {
    const struct op_list *ops;
    uint32_t op_count, sm_count;
    uint32_t step_number, token_count, entry;
    uint64_t begin_ns;     /* of the step: a mark before it is left from another and was not passed */
    const uint64_t *marks; /* [op][SM][MARKS] */
};

/* 0 if the SM did not pass the mark. */
uint64_t trace_get_mark_ns(const struct trace *trace, uint32_t op, uint32_t sm, enum trace_mark mark);

/* The file is whole JSON after every call. Each step is a process with a thread for each SM. */
[[nodiscard]] FILE *trace_open(const char *path, struct error *error);
[[nodiscard]] bool trace_append(FILE *file, const struct trace *trace, struct error *error);

#endif
