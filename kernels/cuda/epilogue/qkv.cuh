// QK-norm and RoPE, and where a GEMM step's queries, keys and values go.
#pragma once

#include "kernels/cuda/attention/kv_cache.cuh"

// RoPE's cosine and sine. The angle loses its whole turns exactly, as the fast functions are good only to
// 2^-21 within one turn; 1/2pi comes in two parts for that.
DEVICE float2 compute_rotation(uint32_t position, float frequency)
{
    constexpr float HIGH = 0x1.45f306p-3f, LOW = 0x1.b9391p-28f, ROUNDER = 0x1.8p23f;
    float angle = (float)position * frequency, turns = fmaf(angle, HIGH, ROUNDER) - ROUNDER;
    float rest = fmaf(angle, LOW, fmaf(angle, HIGH, -turns)) * (2 * (float)M_PI);
    return {__cosf(rest), __sinf(rest)};
}

// `get_frequency(i)` is 0 for a value that is not rotated.
template <class Fragment, class Frequency>
DEVICE void apply_rope(Fragment &x, const uint32_t (&positions)[Fragment::SPANS], float rope_scale,
                       Frequency get_frequency)
{
    const Fragment before = x;
#pragma unroll
    for (uint32_t i = 0; i < Fragment::COUNT; i++) {
        float frequency = get_frequency(i), scale = frequency == 0 ? 1 : rope_scale;
#pragma unroll
        for (uint32_t span = 0; span < Fragment::SPANS; span++) {
            float2 rotation = compute_rotation(positions[span], frequency);
            float partner = before.get_partner(span, i); // a shuffle, so outside the lanes' condition
            partner = x.get_offset(i) & 8 ? partner : -partner;
            x.values[span][i] = fmaf(partner, rotation.y, before.values[span][i] * rotation.x) * scale;
        }
    }
}

// A span that is all of its norm's features is normalized here. Any other only gets the weight, and
// `store_sum_of_squares(span, sum)` leaves 1/rms, which commutes with RoPE, to the op that reads it.
template <class Fragment, class NormWeight, class StoreSum>
DEVICE void apply_qk_norm(const device_model &model, const device_attention &attention, Fragment &x,
                          bool is_value, NormWeight get_norm_weight, StoreSum store_sum_of_squares)
{
    bool is_complete = attention.qk_norm == QK_NORM_EACH_HEAD && attention.head_dim == Fragment::WIDTH;
    float sums_of_squares[Fragment::SPANS];
#pragma unroll
    for (uint32_t span = 0; span < Fragment::SPANS; span++)
        sums_of_squares[span] = x.reduce_sum_of_squares(span);
#pragma unroll
    for (uint32_t span = 0; span < Fragment::SPANS; span++) {
        float scale = is_complete && !is_value
                          ? rsqrtf(fmaf(sums_of_squares[span], 1.0f / Fragment::WIDTH, model.norm_epsilon))
                          : 1;
#pragma unroll
        for (uint32_t i = 0; i < Fragment::COUNT; i++)
            x.values[span][i] *= scale * get_norm_weight(i);
    }
#pragma unroll
    for (uint32_t span = 0; span < Fragment::SPANS; span++)
        if (!is_complete && !is_value && x.is_valid[span] && x.lane == 0)
            store_sum_of_squares(span, sums_of_squares[span]);
}

// A lane's spans are the same features, of one head. Lanes that hold values have weights of 1 and frequencies
// of 0.
template <class Fragment, class NormWeight, class Frequency, class StoreSum>
DEVICE void normalize_and_rotate(const device_model &model, const device_attention &attention, Fragment &x,
                                 const uint32_t (&positions)[Fragment::SPANS], NormWeight get_norm_weight,
                                 Frequency get_frequency, StoreSum store_sum_of_squares)
{
    bool is_value =
        x.first_features[0] >= (attention.head_count + attention.kv_head_count) * attention.head_dim;
    if (__all_sync(ALL_LANES, is_value))
        return;
    if (attention.qk_norm != QK_NORM_NONE)
        apply_qk_norm(model, attention, x, is_value, get_norm_weight, store_sum_of_squares);
    apply_rope(x, positions, attention.rope_scale, get_frequency);
}

// GEMM path: each span is a whole head.
template <class Variant, class Head, class NormWeight, class Frequency>
DEVICE void run_qkv_epilogue(const device_model &model, const device_op &op, Head &x,
                             const uint32_t (&positions)[Head::SPANS], const uint32_t (&pages)[Head::SPANS],
                             NormWeight get_norm_weight, Frequency get_frequency)
{
    const device_attention &attention = model.attention[op.attention_class];
    uint32_t head = x.first_features[0] / Head::WIDTH,
             rotated_heads = attention.head_count + attention.kv_head_count;
    normalize_and_rotate(model, attention, x, positions, get_norm_weight, get_frequency,
                         [&](uint32_t span, float sum) {
                             model.head_sum_of_squares[x.tokens[span] * rotated_heads + head] = sum;
                         });
    bool is_cached = head >= attention.head_count, is_value = head >= rotated_heads;
    if (!__all_sync(ALL_LANES, is_cached))
        store_bf16_rows(x, as_global(op.gemm.output.values), attention.head_count * Head::WIDTH);
    if (!__any_sync(ALL_LANES, is_cached))
        return;
#pragma unroll
    for (bool &is_valid : x.is_valid)
        is_valid &= is_cached;
    dispatch_kv_format<Variant, Head::WIDTH>(model, [&](auto cache) INLINED {
        store_in_cache<decltype(cache)>(model, op, x,
                                        head - (is_value ? rotated_heads : attention.head_count), is_value,
                                        positions, pages);
    });
}
