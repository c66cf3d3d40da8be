/* Llama 2 and 3, and the many models with their layout. */
#include "engine/model/family.h"

static void build_llama(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    attention.qkv.has_bias = attention.out.has_bias =
        settings_get_bool(shape->config, "attention_bias", false);
    struct mlp_block mlp = blocks_read_mlp(shape);
    mlp.gate_up.has_bias = mlp.down.has_bias = settings_get_bool(shape->config, "mlp_bias", false);

    blocks_add_embedding(builder);
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        blocks_add_attention(builder, layer, &attention);
        blocks_add_mlp(builder, layer, &mlp);
    }
    blocks_add_head(builder);
}

const struct family FAMILY_LLAMA = {
    .architecture = "LlamaForCausalLM",
    .model_type = "llama",
    .defaults = {.rope_theta = 1e4, .norm_epsilon = 1e-6, .context_tokens = 2048},
    .build = build_llama,
};
