/* The error of a failed request, independent of the API that serializes it (see protocol.h). */
#ifndef TOKAMAK_SERVER_API_API_ERROR_H
#define TOKAMAK_SERVER_API_API_ERROR_H

#include "base/error.h"
#include "base/str.h"

/* A kind determines the HTTP status and the code: see the table in api_error.c. */
enum api_error_kind {
    API_ERROR_NONE,
    API_ERROR_INVALID_REQUEST,
    API_ERROR_CONTEXT_LENGTH_EXCEEDED,
    API_ERROR_INVALID_API_KEY,
    API_ERROR_FORBIDDEN,
    API_ERROR_MODEL_NOT_FOUND,
    API_ERROR_UNKNOWN_URL,
    API_ERROR_METHOD_NOT_ALLOWED,
    API_ERROR_REQUEST_TIMEOUT,
    API_ERROR_BODY_TOO_LARGE,
    API_ERROR_URL_TOO_LONG,
    API_ERROR_UNSUPPORTED_ENCODING,
    API_ERROR_HEADERS_TOO_LARGE,
    API_ERROR_CLIENT_DISCONNECTED,
    API_ERROR_ENGINE_FAILED,
    API_ERROR_NONFINITE_LOGITS,
    API_ERROR_UNAVAILABLE,
    API_ERROR_OVERLOADED,
    API_ERROR_SHUTTING_DOWN,
    API_ERROR_ENGINE_UNHEALTHY,
    API_ERROR_UNSUPPORTED_HTTP_VERSION,
    API_ERROR_KIND_COUNT,
};

/* Zero-initialized means no error. Only the first error is recorded, so validation can continue after it.
 * `kind` and `param` are part of the API and never depend on the text of `message`. */
struct api_error {
    enum api_error_kind kind;
    /* Path of the invalid field, such as "messages[2].role", or empty. It is logged, so it must not contain
     * text from the request. */
    char param[ERROR_FIELD_BYTES];
    char message[ERROR_MESSAGE_BYTES];
};

/* The next four functions always return false. A `param` that is not nullptr also prefixes the message. */
bool api_error_set(struct api_error *api_error, enum api_error_kind kind, const char *param,
                   const char *format, ...) __attribute__((format(printf, 4, 5)));
/* API_ERROR_INVALID_REQUEST for the body as a whole, without a param. */
bool api_error_reject_body(struct api_error *api_error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* API_ERROR_INVALID_REQUEST for one field. */
bool api_error_reject_param(struct api_error *api_error, const char *param, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* API_ERROR_INVALID_REQUEST with the message of `cause`, and its field as the param. */
bool api_error_reject_with_cause(struct api_error *api_error, const struct error *cause);

int api_error_get_status(const struct api_error *api_error);
/* OpenAI's `code`, or nullptr if the kind has none. */
const char *api_error_get_code(const struct api_error *api_error);
/* The first kind with this HTTP status, for errors of the HTTP layer. The default is
 * API_ERROR_INVALID_REQUEST. */
enum api_error_kind api_error_find_kind(int status);

#endif
