/* The small kernels that put tensors into the device's layout at start-up. */
#ifndef TOKAMAK_KERNELS_CUDA_HOST_PACK_H
#define TOKAMAK_KERNELS_CUDA_HOST_PACK_H

#include "kernels/cuda/abi/pack_job.h"
#include "kernels/cuda/host/status.h"

#ifdef __cplusplus
extern "C" {
#endif

[[nodiscard]] cudaError_t pack_tensor(const struct pack_job *job, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
