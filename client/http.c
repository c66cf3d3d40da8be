#include "client/http.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/utf8.h"
#include "base/version.h"

enum {
    CONNECT_TIMEOUT_SECONDS = 30,
    FETCH_TIMEOUT_SECONDS = 120,
    MAX_REDIRECTS = 10,
    MAX_RESPONSE_BYTES = 64 << 20
};
enum { MAX_QUOTED_BYTES = 300 };

CURL *http_client_create_transfer(const char *url, const char *token)
{
    CURL *transfer = curl_easy_init();
    if (!transfer) {
        log_error("curl_easy_init failed");
        abort();
    }
    curl_easy_setopt(transfer, CURLOPT_URL, url);
#if LIBCURL_VERSION_NUM >= 0x075500
    curl_easy_setopt(transfer, CURLOPT_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(transfer, CURLOPT_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    curl_easy_setopt(transfer, CURLOPT_USERAGENT, "tokamak/" TOKAMAK_VERSION);
    curl_easy_setopt(transfer, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(transfer, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_SECONDS);
    curl_easy_setopt(transfer, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(transfer, CURLOPT_MAXREDIRS, (long)MAX_REDIRECTS);
    /* The curl program and Python read these; libcurl does not. */
    const char *ca_bundle = getenv("CURL_CA_BUNDLE") ? getenv("CURL_CA_BUNDLE") : getenv("SSL_CERT_FILE");
    if (ca_bundle && *ca_bundle)
        curl_easy_setopt(transfer, CURLOPT_CAINFO, ca_bundle);
    if (token && *token) {
        curl_easy_setopt(transfer, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(transfer, CURLOPT_XOAUTH2_BEARER, token);
    }
    return transfer;
}

long http_client_get_status(CURL *transfer)
{
    long status = 0;
    curl_easy_getinfo(transfer, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

bool http_client_set_error(long status, struct str body, struct error *error)
{
    struct json *response = json_parse(body, nullptr, error);
    const struct json *cause = json_get(response, "error") ? json_get(response, "error") : response;
    struct str message = json_get_string(json_is(cause, JSON_STRING) ? cause : json_get(cause, "message"));
    message = utf8_truncate(str_trim(message.size ? message : body), MAX_QUOTED_BYTES);
    error_set(error, "HTTP %ld%s%.*s", status, message.size ? ": " : "", STR_ARG(message));
    json_free(response);
    return false;
}

static size_t append_response_data(char *data, size_t size, size_t count, void *context)
{
    struct buf *body = context;
    buf_append(body, (struct str){data, size * count});
    return body->size > MAX_RESPONSE_BYTES ? 0 : size * count;
}

struct json *http_client_fetch_json(CURL *transfer, struct error *error)
{
    struct buf body = {};
    struct json *response = nullptr;
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, append_response_data);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, &body);
    curl_easy_setopt(transfer, CURLOPT_TIMEOUT, (long)FETCH_TIMEOUT_SECONDS);
    CURLcode code = curl_easy_perform(transfer);
    if (code != CURLE_OK)
        error_set(error, "%s", curl_easy_strerror(code));
    else if (http_client_get_status(transfer) != 200)
        http_client_set_error(http_client_get_status(transfer), buf_str(&body), error);
    else
        response = json_parse(buf_str(&body), nullptr, error);
    buf_deinit(&body);
    return response;
}

void http_client_set_post_body(CURL *transfer, struct str body)
{
    curl_easy_setopt(transfer, CURLOPT_POSTREDIR, (long)CURL_REDIR_POST_ALL);
    curl_easy_setopt(transfer, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)body.size);
    curl_easy_setopt(transfer, CURLOPT_POSTFIELDS, body.data);
}
