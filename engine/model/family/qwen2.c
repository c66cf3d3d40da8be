/* Qwen2 and Qwen2.5: biases on q, k and v, whatever the config says. */
#include "engine/model/family.h"

static void build_qwen2(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    attention.qkv.has_bias = true;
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

const struct family FAMILY_QWEN2 = {
    .architecture = "Qwen2ForCausalLM",
    .model_type = "qwen2",
    .defaults = {.rope_theta = 1e4, .norm_epsilon = 1e-6, .context_tokens = 32768, .window = 4096},
    .build = build_qwen2,
};
