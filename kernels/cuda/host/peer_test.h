/* The kernel of the start-up self-test: the GEMV path's all-reduce, on numbers whose total NCCL can check. */
#ifndef TOKAMAK_KERNELS_CUDA_HOST_PEER_TEST_H
#define TOKAMAK_KERNELS_CUDA_HOST_PEER_TEST_H

#include "kernels/cuda/abi/model.h"
#include "kernels/cuda/host/status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Both arrays are [SELF_TEST_FLAGS][GEMV_MAX_TOKENS][hidden]. It writes this rank's partials, which are
 * integers, and their sums over the ranks: NaN where a peer's partial did not come within a few seconds. */
[[nodiscard]] cudaError_t peer_test_launch(const struct device_model *model, float *partials, float *sums,
                                           cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
