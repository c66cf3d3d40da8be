/* OLMoE: q and k are each normed over all their heads, and every layer has experts. */
#include "engine/model/family.h"

static void build_olmoe(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    attention.qkv.has_bias = attention.out.has_bias =
        settings_get_bool(shape->config, "attention_bias", false);
    attention.heads.qk_norm = QK_NORM_ALL_HEADS;
    struct experts_block experts = blocks_read_experts(shape, "intermediate_size");
    experts.routing.normalizes_routing_weights = settings_get_bool(shape->config, "norm_topk_prob", false);

    blocks_add_embedding(builder);
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        blocks_add_attention(builder, layer, &attention);
        blocks_add_experts(builder, layer, &experts);
    }
    blocks_add_head(builder);
}

const struct family FAMILY_OLMOE = {
    .architecture = "OlmoeForCausalLM",
    .model_type = "olmoe",
    .defaults = {.rope_theta = 1e4, .norm_epsilon = 1e-5, .context_tokens = 4096},
    .build = build_olmoe,
};
