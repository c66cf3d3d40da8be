/* --config FILE: a YAML mapping from option names to values, lists, or mappings that stand for JSON objects.
 * A null leaves the default. */
#include <string.h>
#include <yaml.h>

#include "base/file.h"
#include "base/utf8.h"
#include "config/layer.h"

enum { MAX_FILE_BYTES = 1 << 20, MAX_NESTING_DEPTH = 32 };

struct yaml_reader {
    struct option_layer *layer;
    const char *path;
    bool has_non_breaking_space;
    yaml_document_t document;
};

static void report_error(struct yaml_reader *reader, yaml_mark_t mark, struct error *error)
{
    error_set(error, "%s, line %zu: %s%s", reader->path, mark.line + 1, error->message,
              reader->has_non_breaking_space
                  ? "; the file has non-breaking spaces, as from a web page: retype them"
                  : "");
    option_report_add_error(reader->layer->report, error);
}

static const yaml_node_t *get_node(struct yaml_reader *reader, int index)
{
    return yaml_document_get_node(&reader->document, index);
}

static struct str get_scalar(const yaml_node_t *node)
{
    return (struct str){(const char *)node->data.scalar.value, node->data.scalar.length};
}

static bool is_plain_scalar(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_null(const yaml_node_t *node)
{
    return is_plain_scalar(node) &&
           (!node->data.scalar.length || option_find_choice("~|null", get_scalar(node)) >= 0);
}

/* A plain scalar has the type that YAML 1.1 gives it, as in vLLM. */
static void write_json_scalar(const yaml_node_t *node, struct buf *out)
{
    struct error error;
    struct str text = get_scalar(node);
    struct json *json = is_plain_scalar(node) ? json_parse(text, nullptr, &error) : nullptr;
    bool is_true;
    if (is_null(node))
        buf_append(out, STR("null"));
    else if (json)
        json_write(out, json);
    else if (is_plain_scalar(node) && option_parse_bool(text, &is_true, &error))
        buf_append(out, is_true ? STR("true") : STR("false"));
    else
        json_write_string(out, text);
    json_free(json);
}

/* The limits also stop aliases that are cyclic or expand exponentially. */
static bool write_json(struct yaml_reader *reader, const yaml_node_t *node, int depth, struct buf *out,
                       struct error *error)
{
    if (depth > MAX_NESTING_DEPTH || out->size > OPTION_MAX_JSON_BYTES)
        return error_set(error, "exceeds %d levels of nesting or %d bytes", MAX_NESTING_DEPTH,
                         OPTION_MAX_JSON_BYTES);
    if (node->type == YAML_SCALAR_NODE) {
        write_json_scalar(node, out);
        return true;
    }
    bool ok = true;
    if (node->type == YAML_SEQUENCE_NODE) {
        buf_push(out, '[');
        for (const yaml_node_item_t *item = node->data.sequence.items.start;
             ok && item < node->data.sequence.items.top; item++) {
            json_write_comma(out);
            ok = write_json(reader, get_node(reader, *item), depth + 1, out, error);
        }
        buf_push(out, ']');
        return ok;
    }
    buf_push(out, '{');
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         ok && pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = get_node(reader, pair->key);
        if (key->type != YAML_SCALAR_NODE)
            return error_set(error, "expected scalar keys");
        json_write_comma(out);
        json_write_string(out, get_scalar(key));
        buf_push(out, ':');
        ok = write_json(reader, get_node(reader, pair->value), depth + 1, out, error);
    }
    buf_push(out, '}');
    return ok;
}

static bool assign_text(struct yaml_reader *reader, const struct option_target *target, struct str text,
                        struct error *error)
{
    if (str_find(text, STR("\xEF\xBF\xBD")) >= 0)
        return error_set(error, "the value is not UTF-8; save the file as UTF-8");
    return option_layer_assign(reader->layer, target, text, error);
}

static bool read_scalar(struct yaml_reader *reader, const struct option_target *target,
                        const yaml_node_t *node, struct error *error)
{
    if (node->type != YAML_SCALAR_NODE)
        return error_set(error, "expected a scalar value%s",
                         target->arity == OPTION_ARITY_MANY ? " or a list" : "");
    if (option_row_requires_value(target->row) && (is_null(node) || node->tag[0] == '!'))
        return error_set(error, "the value is empty; quote a value that starts with #, ! or &, or remove the "
                                "line");
    return assign_text(reader, target, get_scalar(node), error);
}

static bool read_value(struct yaml_reader *reader, const struct option_target *target,
                       const yaml_node_t *node, struct error *error)
{
    if (is_null(node) && !*target->key_path && !option_row_requires_value(target->row))
        return true;
    bool is_json = !target->row || target->arity == OPTION_ARITY_JSON;
    if (*target->key_path || (is_json && node->type != YAML_SCALAR_NODE)) {
        struct buf json = {};
        bool is_list_append = str_ends_with(str_from(target->key_path), STR("+"));
        bool ok = is_list_append ? read_scalar(reader, target, node, error)
                                 : write_json(reader, node, 0, &json, error) &&
                                       assign_text(reader, target, buf_str(&json), error);
        buf_deinit(&json);
        return ok;
    }
    if (target->arity != OPTION_ARITY_MANY || node->type != YAML_SEQUENCE_NODE)
        return read_scalar(reader, target, node, error);
    const yaml_node_item_t *item = node->data.sequence.items.start, *end = node->data.sequence.items.top;
    if (item == end)
        return assign_text(reader, target, STR("[]"), error);
    while (item < end && read_scalar(reader, target, get_node(reader, *item), error))
        item++;
    return item == end;
}

static bool read_member(struct yaml_reader *reader, const yaml_node_t *key, const yaml_node_t *value,
                        struct error *error)
{
    if (key->type != YAML_SCALAR_NODE)
        return error_set(error, "expected an option's name");
    struct str name = get_scalar(key);
    struct option_target target;
    if (!option_find_target(reader->layer->table, name, false, &target)) {
        bool is_negated;
        const char *suggestion = option_suggest_name(reader->layer->table, name, &is_negated);
        return error_set(error, "unknown option '%.*s'%s%s%s", STR_ARG(name),
                         suggestion ? "; did you mean '" : "", suggestion ? suggestion : "",
                         suggestion ? "'?" : "");
    }
    if (option_layer_is_assigned(reader->layer, &target))
        return error_set(error, "%s is given twice", target.name);
    return read_value(reader, &target, value, error) || error_wrap(error, "%s", target.name);
}

static void read_root(struct yaml_reader *reader, const yaml_node_t *root)
{
    struct error error;
    if (is_null(root))
        return;
    if (root->type != YAML_MAPPING_NODE) {
        error_set(&error, "expected lines such as 'port: 8000', with a space after the colon");
        report_error(reader, root->start_mark, &error);
        return;
    }
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top;
         pair++) {
        const yaml_node_t *key = get_node(reader, pair->key);
        if (!read_member(reader, key, get_node(reader, pair->value), &error))
            report_error(reader, key->start_mark, &error);
    }
}

static void read_documents(struct yaml_reader *reader, struct str text)
{
    yaml_parser_t parser;
    yaml_parser_initialize(&parser);
    yaml_parser_set_input_string(&parser, (const unsigned char *)text.data, text.size);
    for (bool has_root = true; has_root;) {
        if (!yaml_parser_load(&parser, &reader->document)) {
            struct error error;
            error_set(
                &error,
                "invalid YAML: %s (indent with spaces, and put Windows paths and values that start with "
                "punctuation in single quotes)",
                parser.problem ? parser.problem : "out of memory");
            report_error(reader, parser.problem_mark, &error);
            break;
        }
        const yaml_node_t *root = yaml_document_get_root_node(&reader->document);
        has_root = root != nullptr;
        if (root)
            read_root(reader, root);
        yaml_document_delete(&reader->document);
    }
    yaml_parser_delete(&parser);
}

void option_layer_read_file(struct option_layer *layer, const char *path)
{
    struct buf raw = {}, text = {};
    struct error error;
    if (file_read_text(path, MAX_FILE_BYTES, &raw, &error)) {
        /* An accent from a Windows code page is harmless in a comment; assign_text rejects it in a value. */
        utf8_append_repaired(&text, buf_str(&raw));
        struct yaml_reader reader = {.layer = layer,
                                     .path = path,
                                     .has_non_breaking_space =
                                         str_find(buf_str(&text), STR("\xC2\xA0")) >= 0};
        read_documents(&reader, buf_str(&text));
    } else {
        option_report_add_error(layer->report, &error);
    }
    buf_deinit(&raw);
    buf_deinit(&text);
}
