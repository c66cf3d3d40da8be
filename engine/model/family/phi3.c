/* Phi-3 and Phi-4: Mistral with q, k and v in one tensor, gate and up in another, and RoPE on part of a head.
 */
#include "engine/model/family.h"

static void build_phi3(struct builder *builder, const struct shape *shape)
{
    struct attention_block attention = blocks_read_attention(shape);
    attention.qkv = (struct linear){.modules = {"self_attn.qkv_proj"}};
    attention.heads.window = shape_read_window(shape);
    struct mlp_block mlp = blocks_read_mlp(shape);
    mlp.gate_up = (struct linear){.modules = {"mlp.gate_up_proj"}};

    blocks_add_embedding(builder);
    for (uint32_t layer = 0; layer < shape->layer_count; layer++) {
        blocks_add_attention(builder, layer, &attention);
        blocks_add_mlp(builder, layer, &mlp);
    }
    blocks_add_head(builder);
}

const struct family FAMILY_PHI3 = {
    .architecture = "Phi3ForCausalLM",
    .model_type = "phi3",
    .defaults = {.rope_theta = 1e4,
                 .norm_epsilon = 1e-5,
                 .context_tokens = 4096,
                 .original_context_tokens = 4096,
                 .reads_partial_rotary_factor = true,
                 .has_longrope_aliases = true},
    .build = build_phi3,
};
