#include "client/hub/environment.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"

enum { MAX_TRIMMED_FILE_BYTES = 4096 };

static const char *get_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : nullptr;
}

static bool is_variable_true(const char *name)
{
    const char *value = get_variable(name);
    return value && (strcmp(value, "1") == 0 || strcasecmp(value, "true") == 0 ||
                     strcasecmp(value, "yes") == 0 || strcasecmp(value, "on") == 0);
}

/* Expands a leading ~ to $HOME. */
static void append_path(struct buf *out, const char *path)
{
    bool has_tilde = path[0] == '~' && (path[1] == '/' || !path[1]) && get_variable("HOME");
    buf_printf(out, "%s%s", has_tilde ? get_variable("HOME") : "", path + has_tilde);
}

void hub_read_trimmed_file(const char *path, struct buf *out)
{
    struct buf text = {};
    struct error ignored;
    if (file_read_text(path, MAX_TRIMMED_FILE_BYTES, &text, &ignored))
        buf_append(out, str_trim(buf_str(&text)));
    buf_deinit(&text);
}

static void read_token(struct hub_environment *environment, const char *home, const char *option_value)
{
    const char *variable = get_variable("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *token = option_value ? option_value : get_variable(variable);
    if (token) {
        buf_append(&environment->token, str_trim(str_from(token)));
        buf_append(&environment->token_source, str_from(option_value ? "--hf-token" : variable));
        return;
    }
    const char *path = get_variable("HF_TOKEN_PATH");
    if (path)
        append_path(&environment->token_source, path);
    else
        buf_printf(&environment->token_source, "%s/token", home);
    hub_read_trimmed_file(environment->token_source.data, &environment->token);
}

static void append_home_directory(struct buf *out)
{
    const char *home = get_variable("HF_HOME"), *cache = get_variable("XDG_CACHE_HOME");
    append_path(out, home ? home : cache ? cache : get_variable("HOME") ? "~/.cache" : ".cache");
    buf_append(out, home ? STR("") : STR("/huggingface"));
}

void hub_environment_init(struct hub_environment *environment, const char *download_directory,
                          const char *token)
{
    *environment = (struct hub_environment){
        .offline_variable = is_variable_true("HF_HUB_OFFLINE")         ? "HF_HUB_OFFLINE"
                            : is_variable_true("TRANSFORMERS_OFFLINE") ? "TRANSFORMERS_OFFLINE"
                                                                       : nullptr};
    struct str endpoint =
        str_from(get_variable("HF_ENDPOINT") ? get_variable("HF_ENDPOINT") : "https://huggingface.co");
    endpoint.size -= str_ends_with(endpoint, STR("/"));
    buf_append(&environment->endpoint, endpoint);

    struct buf home = {};
    append_home_directory(&home);
    const char *cache = download_directory             ? download_directory
                        : get_variable("HF_HUB_CACHE") ? get_variable("HF_HUB_CACHE")
                                                       : get_variable("HUGGINGFACE_HUB_CACHE");
    if (cache)
        append_path(&environment->cache_directory, cache);
    else
        buf_printf(&environment->cache_directory, "%s/hub", home.data);
    read_token(environment, home.data, token);
    buf_deinit(&home);
}

void hub_environment_deinit(struct hub_environment *environment)
{
    buf_deinit(&environment->endpoint);
    buf_deinit(&environment->cache_directory);
    buf_deinit(&environment->token);
    buf_deinit(&environment->token_source);
}
