/* The bytes that describe one step to the megakernel: a device_step, then the arrays that it names. */
#ifndef TOKAMAK_KERNELS_CUDA_PLAN_STEP_METADATA_H
#define TOKAMAK_KERNELS_CUDA_PLAN_STEP_METADATA_H

#include <assert.h>

#include "kernels/cuda/abi/model.h"

struct step_metadata {
    char *bytes;
    uint32_t used_bytes, capacity_bytes;
};

/* Appends an array, not cleared, and gives its offset. The capacity covers the largest valid step. */
static inline void *step_metadata_allocate_array(struct step_metadata *metadata, uint32_t *offset,
                                                 size_t count, size_t item_bytes)
{
    *offset = round_up(metadata->used_bytes, METADATA_ALIGNMENT);
    assert(*offset + count * item_bytes <= metadata->capacity_bytes);
    metadata->used_bytes = *offset + (uint32_t)(count * item_bytes);
    return metadata->bytes + *offset;
}

#endif
