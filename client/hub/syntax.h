/* Names, hashes and headers from the hub, which are untrusted. */
#ifndef TOKAMAK_CLIENT_HUB_SYNTAX_H
#define TOKAMAK_CLIENT_HUB_SYNTAX_H

#include "base/str.h"

enum { HUB_SHA1_DIGITS = 40, HUB_SHA256_DIGITS = 64 };

/* `text` and `name` must be NUL-terminated. */
bool hub_is_hex(struct str text, size_t digit_count);
/* Whether `name` can go into a path and a URL unescaped, and has at most max_parts parts between slashes. */
bool hub_is_safe_name(struct str name, size_t max_parts);
void hub_append_replacing_slashes(struct buf *out, const char *name, struct str replacement);
/* The query string, without "?", of the rel="next" URL in a Link header. Empty if there is none. */
struct str hub_find_next_page_query(struct str link_header);

#endif
