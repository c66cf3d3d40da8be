/* CUDA's status codes as errors. */
#ifndef TOKAMAK_KERNELS_CUDA_HOST_STATUS_H
#define TOKAMAK_KERNELS_CUDA_HOST_STATUS_H

#include <cuda_runtime_api.h>

#include "base/error.h"

/* `action` completes "cannot ...". */
[[nodiscard]] static inline bool cuda_check_status(cudaError_t status, const char *action,
                                                   struct error *error)
{
    return status == cudaSuccess || error_set(error, "cannot %s: %s", action, cudaGetErrorString(status));
}

#endif
