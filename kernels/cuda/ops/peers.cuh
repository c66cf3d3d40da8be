// Values passed between GPUs by ordinary stores into each other's memory, as in NCCL's LL protocol.
//
// Every float travels in 8 bytes beside a flag that identifies the collective, and an aligned 8-byte store is
// atomic. So a reader that sees the flag has the value, and no fence or order between stores is needed.
// All-reduces alternate between two slots: a rank can start collective n + 2 only with every peer's partial
// of n + 1, which a peer sends after it has read n.
#pragma once

#include "kernels/cuda/abi/model.h"
#include "kernels/cuda/runtime/numeric.cuh"

constexpr uint32_t NO_RANK = ~0u;

DEVICE void send_ll_values(ll_value *to, float2 values, uint32_t flag)
{
    store_to_peer(to, {__float_as_uint(values.x), flag, __float_as_uint(values.y), flag});
}

DEVICE bool has_flag(uint4 words, uint32_t flag)
{
    return words.y == flag && words.w == flag;
}

// Of rank 0's partial in the slot; each later rank's lies peer_count_partial_values() further.
DEVICE uint32_t get_all_reduce_offset(const device_model &model, uint32_t flag, uint32_t token, uint32_t row)
{
    return flag % 2 * PROGRAM_MAX_RANKS * peer_count_partial_values(model.hidden_size) +
           token * model.hidden_size + row;
}

// Gives every rank of the process group, this one included, two rows of a token.
DEVICE void send_partial(const device_model &model, uint32_t flag, uint32_t token, uint32_t row,
                         float2 partial)
{
#pragma unroll
    for (uint32_t rank = 0; rank < PROGRAM_MAX_RANKS; rank++)
        if (rank < model.rank_count)
            send_ll_values(model.all_reduce_outboxes[rank] + get_all_reduce_offset(model, flag, token, row),
                           partial, flag);
}

// Adds the ranks' partials in their order, so that all get the same bits. Returns a rank whose partial has
// not come, or NO_RANK.
DEVICE uint32_t try_reduce_partials(const device_model &model, uint32_t flag, uint32_t token, uint32_t row,
                                    float2 &sum)
{
    const ll_value *from = model.all_reduce_inbox + get_all_reduce_offset(model, flag, token, row);
    uint4 partials[PROGRAM_MAX_RANKS];
#pragma unroll
    for (uint32_t rank = 0; rank < PROGRAM_MAX_RANKS; rank++)
        partials[rank] = load_from_peer_if(rank < model.rank_count,
                                           from + rank * peer_count_partial_values(model.hidden_size));
    uint32_t missing = NO_RANK;
    sum = {};
#pragma unroll
    for (uint32_t rank = 0; rank < PROGRAM_MAX_RANKS; rank++) {
        missing = rank < model.rank_count && !has_flag(partials[rank], flag) ? rank : missing;
        sum = {sum.x + __uint_as_float(partials[rank].x), sum.y + __uint_as_float(partials[rank].z)};
    }
    return missing;
}
