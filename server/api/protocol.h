/* What the routes of one vendor's API share: the header that carries the API key, and the error format. */
#ifndef TOKAMAK_SERVER_API_PROTOCOL_H
#define TOKAMAK_SERVER_API_PROTOCOL_H

#include "server/api/api_error.h"

struct api_key_header {
    const char *name;
    const char *scheme; /* precedes the key, with its space: "Bearer ". Empty for a bare key */
};

struct api_protocol {
    /* A valid key in any of them is accepted. The list ends with a zeroed entry. */
    struct api_key_header key_headers[3];
    /* Appends the JSON body of an error response. */
    void (*write_error)(const struct api_error *api_error, struct buf *out);
};

extern const struct api_protocol API_PROTOCOL_OPENAI, API_PROTOCOL_ANTHROPIC;

/* The key in `value`, which is the value of `header`. Empty if the scheme differs. */
struct str api_key_header_parse_value(const struct api_key_header *header, struct str value);

#endif
