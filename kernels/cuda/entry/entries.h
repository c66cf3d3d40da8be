/* The megakernel's entry points. Each takes a device_model and a device_launch, and needs one block on every
 * SM at once. */
#ifndef TOKAMAK_KERNELS_CUDA_ENTRY_ENTRIES_H
#define TOKAMAK_KERNELS_CUDA_ENTRY_ENTRIES_H

#include "kernels/cuda/entry/variants.h"

#ifdef __cplusplus
extern "C" {
#endif

struct entry_point {
    const void *kernel;
    uint32_t threads, shared_bytes, cluster_size;
};

#define DECLARE_ENTRIES(name, ...)                  \
    struct entry_point entry_get_gemv_##name(void); \
    struct entry_point entry_get_gemm_##name(void);
FOR_EACH_VARIANT(DECLARE_ENTRIES)

#ifdef __cplusplus
}
#endif

#endif
