#include "server/api/api_error.h"

#include <stdarg.h>
#include <stdio.h>

static const struct {
    int status;
    const char *code;
} KINDS[API_ERROR_KIND_COUNT] = {
    [API_ERROR_NONE] = {200, nullptr},
    [API_ERROR_INVALID_REQUEST] = {400, nullptr},
    [API_ERROR_CONTEXT_LENGTH_EXCEEDED] = {400, "context_length_exceeded"},
    [API_ERROR_INVALID_API_KEY] = {401, "invalid_api_key"},
    [API_ERROR_FORBIDDEN] = {403, nullptr},
    [API_ERROR_MODEL_NOT_FOUND] = {404, "model_not_found"},
    [API_ERROR_UNKNOWN_URL] = {404, "unknown_url"},
    [API_ERROR_METHOD_NOT_ALLOWED] = {405, nullptr},
    [API_ERROR_REQUEST_TIMEOUT] = {408, nullptr},
    [API_ERROR_BODY_TOO_LARGE] = {413, nullptr},
    [API_ERROR_URL_TOO_LONG] = {414, nullptr},
    [API_ERROR_UNSUPPORTED_ENCODING] = {415, nullptr},
    [API_ERROR_HEADERS_TOO_LARGE] = {431, nullptr},
    [API_ERROR_CLIENT_DISCONNECTED] = {499, nullptr},
    [API_ERROR_ENGINE_FAILED] = {500, "engine_failed"},
    [API_ERROR_NONFINITE_LOGITS] = {500, "nonfinite_logits"},
    [API_ERROR_UNAVAILABLE] = {503, nullptr},
    [API_ERROR_OVERLOADED] = {503, "server_overloaded"},
    [API_ERROR_SHUTTING_DOWN] = {503, "server_shutting_down"},
    [API_ERROR_ENGINE_UNHEALTHY] = {503, "engine_unhealthy"},
    [API_ERROR_UNSUPPORTED_HTTP_VERSION] = {505, nullptr},
};

__attribute__((format(printf, 4, 0))) static void record_error(struct api_error *api_error,
                                                               enum api_error_kind kind, const char *param,
                                                               const char *format, va_list args)
{
    if (api_error->kind)
        return;
    api_error->kind = kind;
    snprintf(api_error->param, sizeof api_error->param, "%s", param ? param : "");
    size_t prefix_bytes = param ? (size_t)snprintf(api_error->message, sizeof api_error->message,
                                                   "%.*s: ", ERROR_FIELD_BYTES, param)
                                : 0;
    vsnprintf(api_error->message + prefix_bytes, sizeof api_error->message - prefix_bytes, format, args);
}

bool api_error_set(struct api_error *api_error, enum api_error_kind kind, const char *param,
                   const char *format, ...)
{
    va_list args;
    va_start(args, format);
    record_error(api_error, kind, param, format, args);
    va_end(args);
    return false;
}

bool api_error_reject_body(struct api_error *api_error, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    record_error(api_error, API_ERROR_INVALID_REQUEST, nullptr, format, args);
    va_end(args);
    return false;
}

bool api_error_reject_param(struct api_error *api_error, const char *param, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    record_error(api_error, API_ERROR_INVALID_REQUEST, param, format, args);
    va_end(args);
    return false;
}

bool api_error_reject_with_cause(struct api_error *api_error, const struct error *cause)
{
    if (api_error->kind)
        return false;
    api_error->kind = API_ERROR_INVALID_REQUEST;
    snprintf(api_error->param, sizeof api_error->param, "%s", cause->field);
    snprintf(api_error->message, sizeof api_error->message, "%s", cause->message);
    return false;
}

int api_error_get_status(const struct api_error *api_error)
{
    return KINDS[api_error->kind].status;
}

const char *api_error_get_code(const struct api_error *api_error)
{
    return KINDS[api_error->kind].code;
}

enum api_error_kind api_error_find_kind(int status)
{
    for (enum api_error_kind kind = API_ERROR_INVALID_REQUEST; kind < API_ERROR_KIND_COUNT; kind++)
        if (KINDS[kind].status == status)
            return kind;
    return API_ERROR_INVALID_REQUEST;
}
