/* End tokens and sampling defaults. A key of generation_config.json that would change which tokens
 * transformers generates is either applied or rejected by name. */
#include "engine/model/generation_config.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"

#define OVERRIDE_FLAG "--override-generation-config"

static const char *const APPLIED_KEYS[] = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "do_sample",
    "suppress_tokens",
    "bad_words_ids",
    "frequency_penalty",
    "eos_token_id",
    "max_new_tokens",
    "skip_special_tokens",
};

/* Null, false and an empty list also disable each of these. */
static const struct unsupported_key {
    const char *name;
    double neutral_value; /* NAN: no number disables it */
} UNSUPPORTED_KEYS[] = {
    {"num_beams", 1},
    {"num_beam_groups", 1},
    {"num_return_sequences", 1},
    {"penalty_alpha", 0},
    {"dola_layers", NAN},
    {"typical_p", 1},
    {"top_h", NAN},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"encoder_repetition_penalty", 1},
    {"no_repeat_ngram_size", 0},
    {"encoder_no_repeat_ngram_size", 0},
    {"min_length", 0},
    {"min_new_tokens", 0},
    {"max_time", NAN},
    {"stop_strings", NAN},
    {"exponential_decay_length_penalty", NAN},
    {"begin_suppress_tokens", NAN},
    {"sequence_bias", NAN},
    {"forced_bos_token_id", NAN},
    {"forced_eos_token_id", NAN},
    {"force_words_ids", NAN},
    {"constraints", NAN},
    {"token_healing", NAN},
    {"guidance_scale", 1},
    {"watermarking_config", NAN},
};

enum {
    APPLIED_KEY_COUNT = sizeof APPLIED_KEYS / sizeof *APPLIED_KEYS,
    UNSUPPORTED_KEY_COUNT = sizeof UNSUPPORTED_KEYS / sizeof *UNSUPPORTED_KEYS,
};

/* False if the set is full and lacks `token`. */
static bool add_unique_token(int32_t *tokens, uint32_t *count, uint32_t capacity, int32_t token)
{
    for (uint32_t i = 0; i < *count; i++)
        if (tokens[i] == token)
            return true;
    if (*count == capacity)
        return false;
    tokens[(*count)++] = token;
    return true;
}

void model_add_eos_token(struct model *model, int32_t token)
{
    add_unique_token(model->eos_tokens, &model->eos_token_count, MODEL_MAX_EOS_TOKENS, token);
}

/* Whether `token` is an id in the vocabulary. The model cannot generate any other id, so that is no failure.
 */
static bool check_token_id(const struct model *model, const struct settings *settings, const char *key,
                           const struct json *token)
{
    if (token->type != JSON_INT)
        settings_fail(settings, key, "must be a token id or a list of them");
    else if (token->integer < 0 || token->integer >= model->program.vocab_size)
        log_warning("%s: %s %lld is outside the vocabulary, so it is ignored", settings->path, key,
                    (long long)token->integer);
    else
        return true;
    return false;
}

void generation_config_read_eos_tokens(struct model *model, const struct settings *settings)
{
    const struct json *value = json_get(settings->object, "eos_token_id");
    bool is_list = json_is(value, JSON_ARRAY);
    for (uint32_t i = 0; value && i < (is_list ? value->count : 1) && !*settings->failed; i++) {
        const struct json *token = is_list ? &value->items[i] : value;
        /* One entry is reserved for the tokenizer's end token. */
        if (check_token_id(model, settings, "eos_token_id", token) &&
            !add_unique_token(model->eos_tokens, &model->eos_token_count, MODEL_MAX_EOS_TOKENS - 1,
                              (int32_t)token->integer))
            settings_fail(settings, "eos_token_id", "must list at most %d tokens", MODEL_MAX_EOS_TOKENS - 1);
    }
}

static void reject_key(const struct settings *settings, const char *key, const char *problem)
{
    settings_fail(settings, key, "%s; remove it, or disable it with " OVERRIDE_FLAG " '{\"%s\": null}'",
                  problem, key);
}

/* An item of bad_words_ids is a list of tokens. A list of one token is equivalent to suppress_tokens. */
static void read_suppressed_tokens(struct model *model, const struct settings *settings, const char *key)
{
    const struct json *list = settings_get_value(settings, key, JSON_ARRAY);
    for (uint32_t i = 0; list && i < list->count && !*settings->failed; i++) {
        const struct json *token = &list->items[i];
        if (token->type == JSON_ARRAY && token->count == 1)
            token = &token->items[0];
        if (token->type == JSON_ARRAY)
            reject_key(settings, key, "is supported only for single tokens");
        else if (check_token_id(model, settings, key, token) &&
                 !add_unique_token(model->suppressed_tokens, &model->suppressed_token_count,
                                   MODEL_MAX_SUPPRESSED_TOKENS, (int32_t)token->integer))
            settings_fail(settings, key, "must list at most %d tokens", MODEL_MAX_SUPPRESSED_TOKENS);
    }
}

static bool is_neutral_value(const struct json *value, double neutral_value)
{
    if (!value)
        return true;
    if (value->type == JSON_ARRAY || value->type == JSON_OBJECT)
        return !value->count;
    return value->type == JSON_BOOL ? !value->boolean
                                    : json_is_number(value) && value->number == neutral_value;
}

static void read_sampling_defaults(struct model *model, const struct settings *settings,
                                   const struct json *overrides)
{
    model->sampling = (struct sampling){
        .temperature = (float)settings_get_number(settings, "temperature", 1, 0, 100),
        .top_p = (float)settings_get_number(settings, "top_p", 1, 0, 1),
        .min_p = (float)settings_get_number(settings, "min_p", 0, 0, 1),
        .top_k = (uint32_t)fmax(0, settings_get_number(settings, "top_k", 0, -1, INT32_MAX)),
        .presence_penalty = (float)settings_get_number(settings, "presence_penalty", 0, -2, 2),
        .frequency_penalty = (float)settings_get_number(settings, "frequency_penalty", 0, -2, 2),
        .repetition_penalty = (float)settings_get_number(settings, "repetition_penalty", 1, 0.01, 100),
    };
    /* A temperature in the overrides takes precedence over the file's do_sample. */
    if (!settings_get_bool(settings, "do_sample", true) &&
        (json_get(overrides, "do_sample") || !json_get(overrides, "temperature")))
        model->sampling.temperature = 0;
    model->max_new_tokens = settings_get_uint(settings, "max_new_tokens", 0, 1, INT32_MAX);
    model->keeps_special_tokens = !settings_get_bool(settings, "skip_special_tokens", true);
    read_suppressed_tokens(model, settings, "suppress_tokens");
    read_suppressed_tokens(model, settings, "bad_words_ids");
    for (const struct unsupported_key *key = UNSUPPORTED_KEYS; key < UNSUPPORTED_KEYS + UNSUPPORTED_KEY_COUNT;
         key++)
        if (!is_neutral_value(json_get(settings->object, key->name), key->neutral_value))
            reject_key(settings, key->name, "is not supported");
}

/* The file has many keys that do not affect sampling, but such a key in the overrides is a mistake. */
static bool check_override_keys(const struct json *overrides, struct error *error)
{
    for (uint32_t i = 0; overrides && i < overrides->count; i++) {
        struct str key = overrides->members[i].key;
        bool is_known = false;
        for (size_t j = 0; j < APPLIED_KEY_COUNT; j++)
            is_known |= str_is(key, APPLIED_KEYS[j]);
        for (size_t j = 0; j < UNSUPPORTED_KEY_COUNT; j++)
            is_known |= str_is(key, UNSUPPORTED_KEYS[j].name);
        if (!is_known)
            return error_set(error, OVERRIDE_FLAG ": unknown key '%.100s'%s", key.data,
                             str_is(key, "max_tokens") ? "; did you mean max_new_tokens?" : "");
    }
    return true;
}

/* `file` may be nullptr. With `uses_defaults` false, only its end tokens are read. */
static bool apply_config(struct model *model, const char *path, const struct json *file, bool uses_defaults,
                         const struct json *overrides, struct error *error)
{
    bool failed = false;
    if (!uses_defaults && !json_find(overrides, STR("eos_token_id")))
        generation_config_read_eos_tokens(model, &(struct settings){file, path, "", error, &failed});
    struct json *merged = settings_merge_overrides(uses_defaults ? file : nullptr, overrides, error);
    struct buf source = {};
    buf_printf(&source, overrides ? "%s with " OVERRIDE_FLAG : "%s", path);
    if (merged) {
        struct settings settings = {merged, source.data, "", error, &failed};
        generation_config_read_eos_tokens(model, &settings);
        read_sampling_defaults(model, &settings, overrides);
    }
    bool ok = merged && !failed;
    buf_deinit(&source);
    json_free(merged);
    return ok;
}

bool model_read_generation_config(struct model *model, const char *model_directory, const char *source,
                                  const char *overrides_json, struct error *error)
{
    bool uses_defaults = !source || strcmp(source, "vllm") != 0;
    bool is_directory = source && uses_defaults && strcmp(source, "auto") != 0;
    char *path = file_join_path(is_directory ? source : model_directory, "generation_config.json");
    struct json *file = nullptr, *overrides = nullptr;
    bool ok = true;
    if (file_exists(path))
        ok = (file = settings_parse_file(path, error)) != nullptr;
    else if (is_directory)
        ok = error_set(error, "--generation-config: %s is missing; expected auto, vllm or a directory", path);
    if (ok && overrides_json)
        ok = (overrides = settings_parse_overrides(overrides_json, OVERRIDE_FLAG, error)) != nullptr;
    ok = ok && check_override_keys(overrides, error) &&
         apply_config(model, path, file, uses_defaults, overrides, error);
    if (is_directory || json_get(overrides, "max_new_tokens"))
        model->max_tokens_limit = model->max_new_tokens;
    json_free(overrides);
    json_free(file);
    free(path);
    return ok;
}
