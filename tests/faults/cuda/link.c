/* A link between GPUs that does not work: in the start-up self-test, one peer never gets this rank's
 * partials. */
#include "kernels/cuda/host/peer_test.h"
#include "tests/faults/faults.h"

DECLARE_WRAPPER(peer_test_launch);

cudaError_t wrap_peer_test_launch(const struct device_model *model, float *partials, float *sums,
                                  cudaStream_t stream)
{
    struct device_model faulty = *model;
    uint32_t rank = model->parallel.dp_rank * model->parallel.tp_size + model->parallel.tp_rank;
    if (injected_faults.broken_link)
        faulty.all_reduce_outboxes[rank ? 0 : 1] = model->all_reduce_outboxes[rank];
    return real_peer_test_launch(&faulty, partials, sums, stream);
}
