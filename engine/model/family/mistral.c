/* Mistral: Llama with a sliding window and no biases. */
#include "engine/model/family.h"

static void build_mistral(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    struct layer_windows windows = shape_read_layer_windows(shape, shape_read_window(shape), 0);
    struct mlp_block mlp = blocks_read_mlp(shape);

    blocks_add_embedding(builder);
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        attention.heads.window = windows.tokens[layer];
        blocks_add_attention(builder, layer, &attention);
        blocks_add_mlp(builder, layer, &mlp);
    }
    blocks_add_head(builder);
}

const struct family FAMILY_MISTRAL = {
    .architecture = "MistralForCausalLM",
    .model_type = "mistral",
    .defaults = {.rope_theta = 1e4, .norm_epsilon = 1e-6, .context_tokens = 131072, .window = 4096},
    .build = build_mistral,
};
