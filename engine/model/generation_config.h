/* The part of generation_config.c that config.json's reader shares. engine/model.h declares the rest. */
#ifndef TOKAMAK_ENGINE_MODEL_GENERATION_CONFIG_H
#define TOKAMAK_ENGINE_MODEL_GENERATION_CONFIG_H

#include "engine/model.h"
#include "engine/model/settings.h"

/* Adds the ids of `eos_token_id` to the model's end tokens. The program's vocab_size must be set. */
void generation_config_read_eos_tokens(struct model *model, const struct settings *settings);

#endif
