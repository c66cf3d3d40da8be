/* Qwen3: each head of q and k is normed. */
#include "engine/model/family.h"

static void build_qwen3(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    attention.qkv.has_bias = attention.out.has_bias =
        settings_get_bool(shape->config, "attention_bias", false);
    attention.heads.qk_norm = QK_NORM_EACH_HEAD;
    struct layer_windows windows = shape_read_optional_windows(shape);
    struct mlp_block mlp = blocks_read_mlp(shape);

    blocks_add_embedding(builder);
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        attention.heads.window = windows.tokens[layer];
        blocks_add_attention(builder, layer, &attention);
        blocks_add_mlp(builder, layer, &mlp);
    }
    blocks_add_head(builder);
}

const struct family FAMILY_QWEN3 = {
    .architecture = "Qwen3ForCausalLM",
    .model_type = "qwen3",
    .defaults =
        {.rope_theta = 1e4, .norm_epsilon = 1e-6, .context_tokens = 32768, .head_dim = 128, .window = 4096},
    .build = build_qwen3,
};
