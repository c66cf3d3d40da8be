/* libcurl helpers for the clients. A transfer belongs to one thread. */
#ifndef TOKAMAK_CLIENT_HTTP_H
#define TOKAMAK_CLIENT_HTTP_H

#include <curl/curl.h>

#include "base/json.h"

/* A transfer of an http or https URL. The bearer token, if any, goes only to the URL's own host, never to one
 * that it redirects to. Release it with curl_easy_cleanup. */
CURL *http_client_create_transfer(const char *url, const char *token);
/* 0 until a response has begun. */
long http_client_get_status(CURL *transfer);
/* Sets `error` from an error response's status and body, in OpenAI's format, the hub's or any other. Returns
 * false. */
bool http_client_set_error(long status, struct str body, struct error *error);

/* Runs the transfer and parses the response. nullptr unless it is 200 with JSON. */
[[nodiscard]] struct json *http_client_fetch_json(CURL *transfer, struct error *error);
/* Makes the transfer a POST. `body` is borrowed until the transfer ends. */
void http_client_set_post_body(CURL *transfer, struct str body);

#endif
