#include "kernels/cuda/host/peer_test.h"

#include "kernels/cuda/ops/peers.cuh"
#include "kernels/sampling.h"

constexpr uint64_t TIMEOUT_NS = 5'000'000'000ull;

// Few enough blocks that all run at once, as each waits for its counterpart on the other GPUs.
static __global__ void all_reduce_test_values(const __grid_constant__ device_model model, float2 *partials,
                                              float2 *sums)
{
    uint32_t pairs = peer_count_partial_values(model.hidden_size) / 2;
    uint64_t rank = model.parallel.dp_rank * model.parallel.tp_size + model.parallel.tp_rank,
             start_ns = get_time_ns();
    for (uint32_t flag = 1; flag <= SELF_TEST_FLAGS; flag++, partials += pairs, sums += pairs) {
        for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < pairs; i += gridDim.x * blockDim.x) {
            uint64_t bits = sampling_derive_stream(rank << 32 | flag, i);
            partials[i] = {(float)(bits & 0xffff), (float)(bits >> 48)};
            send_partial(model, flag, 2 * i / model.hidden_size, 2 * i % model.hidden_size, partials[i]);
        }
        for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < pairs; i += gridDim.x * blockDim.x)
            while (try_reduce_partials(model, flag, 2 * i / model.hidden_size, 2 * i % model.hidden_size,
                                       sums[i]) != NO_RANK)
                if (get_time_ns() - start_ns > TIMEOUT_NS) {
                    sums[i] = {NAN, NAN};
                    break;
                }
    }
}

cudaError_t peer_test_launch(const device_model *model, float *partials, float *sums, cudaStream_t stream)
{
    all_reduce_test_values<<<8, 256, 0, stream>>>(*model, (float2 *)partials, (float2 *)sums);
    return cudaGetLastError();
}
