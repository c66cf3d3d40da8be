/* Both protocols derive an error's `type` from its HTTP status. */
#include "server/api/protocol.h"

#include <strings.h>

#include "base/json.h"

struct str api_key_header_parse_value(const struct api_key_header *header, struct str value)
{
    struct str scheme = str_from(header->scheme);
    if (value.size <= scheme.size || strncasecmp(value.data, scheme.data, scheme.size) != 0)
        return STR("");
    return str_trim(str_slice(value, scheme.size, value.size));
}

static void write_string_or_null(struct buf *out, const char *key, const char *text)
{
    json_write_key(out, key);
    if (text && *text)
        json_write_string(out, str_from(text));
    else
        buf_append(out, STR("null"));
}

static const char *get_openai_error_type(int status)
{
    if (status >= 500)
        return "server_error";
    return status == 401 ? "authentication_error" : "invalid_request_error";
}

static void write_openai_error(const struct api_error *api_error, struct buf *out)
{
    buf_append(out, STR("{\"error\":{"));
    write_string_or_null(out, "message", api_error->message);
    write_string_or_null(out, "type", get_openai_error_type(api_error_get_status(api_error)));
    write_string_or_null(out, "param", api_error->param);
    write_string_or_null(out, "code", api_error_get_code(api_error));
    buf_append(out, STR("}}"));
}

static const char *get_anthropic_error_type(int status)
{
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return "request_too_large";
    case 503:
        return "overloaded_error";
    default:
        return status >= 500 ? "api_error" : "invalid_request_error";
    }
}

static void write_anthropic_error(const struct api_error *api_error, struct buf *out)
{
    /* Anthropic's errors have no code, so clients detect a context overflow by this phrase. */
    struct buf message = {};
    buf_printf(&message, "%s%s",
               api_error->kind == API_ERROR_CONTEXT_LENGTH_EXCEEDED ? "prompt is too long: " : "",
               api_error->message);
    buf_append(out, STR("{\"type\":\"error\",\"error\":{"));
    write_string_or_null(out, "type", get_anthropic_error_type(api_error_get_status(api_error)));
    write_string_or_null(out, "message", message.data);
    buf_append(out, STR("}}"));
    buf_deinit(&message);
}

const struct api_protocol API_PROTOCOL_OPENAI = {
    .key_headers = {{"Authorization", "Bearer "}},
    .write_error = write_openai_error,
};

const struct api_protocol API_PROTOCOL_ANTHROPIC = {
    .key_headers = {{"x-api-key", ""}, {"Authorization", "Bearer "}},
    .write_error = write_anthropic_error,
};
