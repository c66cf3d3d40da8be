#include "server/api/tokenizer_info.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"

enum { MAX_CONFIG_BYTES = 64 << 20 };

static void write_member(struct buf *out, const struct json_member *member)
{
    const struct json *value = &member->value, *token_text = json_get(value, "content");
    json_write_comma(out);
    json_write_string(out, member->key);
    buf_push(out, ':');
    if (token_text || value->type != JSON_OBJECT) {
        json_write(out, token_text ? token_text : value);
        return;
    }
    buf_push(out, '{');
    for (uint32_t i = 0; i < value->count; i++) /* the JSON parser bounds the depth */
        write_member(out, &value->members[i]);
    buf_push(out, '}');
}

bool tokenizer_info_write(const char *directory, struct str chat_template, struct buf *out,
                          struct error *error)
{
    char *path = file_join_path(directory, "tokenizer_config.json");
    bool has_config = file_exists(path);
    struct json *config = has_config ? json_parse_file(path, MAX_CONFIG_BYTES, error) : nullptr;
    free(path);
    if (has_config && !config)
        return false;

    struct str class_name = json_get_string(json_get(config, "tokenizer_class"));
    buf_append(out, STR("{\"tokenizer_class\":"));
    json_write_string(out, class_name.size ? class_name : STR("PreTrainedTokenizerFast"));
    for (uint32_t i = 0; config && config->type == JSON_OBJECT && i < config->count; i++) {
        struct str key = config->members[i].key;
        if (!str_is(key, "tokenizer_class") && !str_is(key, "chat_template") &&
            !str_ends_with(key, STR("_file")))
            write_member(out, &config->members[i]);
    }
    if (chat_template.size) {
        json_write_key(out, "chat_template");
        json_write_string(out, chat_template);
    }
    buf_push(out, '}');
    json_free(config);
    return true;
}
