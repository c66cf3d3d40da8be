/* quant_method fp8, as transformers and vLLM write it. Inputs and the KV cache always get scales of their own
 * as they are made, so activation_scheme does not matter. */
#include "engine/model/quantization.h"

static void read_config(struct quantization *quantization, const struct settings *section)
{
    quantization_expect_one_of(section, "fmt", "e4m3|float8_e4m3fn");
    quantization_expect_one_of(section, "expert_dtype", "fp8");
    bool has_blocks = settings_has_key(section, "weight_block_size");
    if (has_blocks)
        quantization_expect_block_size(section, "weight_block_size");
    quantization->default_scheme = (struct quantization_scheme){
        .format = WEIGHT_FP8, .scale_kinds = has_blocks ? 1 << SCALES_BLOCK : ANY_FP8_SCALES};
    module_list_read(&quantization->exempt, section, "modules_to_not_convert", MODULES_LOOSE);
    module_list_read(&quantization->exempt, section, "ignored_layers", MODULES_LOOSE);
}

const struct checkpoint_format CHECKPOINT_FP8 = {.name = "fp8", .read_config = read_config};
