/* UTF-8 by Unicode's rules: no overlong forms, no surrogates, nothing above U+10FFFF. */
#ifndef TOKAMAK_BASE_UTF8_H
#define TOKAMAK_BASE_UTF8_H

#include <stdint.h>

#include "base/str.h"

enum { UTF8_REPLACEMENT = 0xFFFD, UTF8_MAX_BYTES = 4 };

enum utf8_status {
    UTF8_OK,
    UTF8_INVALID,
    UTF8_INCOMPLETE, /* the text ends inside what could still become a character */
};

struct utf8_char {
    uint32_t code; /* UTF8_REPLACEMENT unless UTF8_OK */
    uint8_t size;  /* bytes to skip, at least 1: if invalid, those that one U+FFFD replaces */
    enum utf8_status status;
};

/* The character at `offset`, which must be below s.size. */
struct utf8_char utf8_decode(struct str s, size_t offset);
/* Returns the bytes written. A `code` that is not a scalar value is written as U+FFFD. */
size_t utf8_encode(uint32_t code, char out[UTF8_MAX_BYTES]);
void utf8_append(struct buf *out, uint32_t code);
/* Appends `s` with U+FFFD for each invalid sequence, as Python's errors="replace" does. */
void utf8_append_repaired(struct buf *out, struct str s);

/* Without a leading byte order mark. */
struct str utf8_strip_bom(struct str s);
/* Size of the longest prefix made of complete, valid characters. */
size_t utf8_get_valid_prefix_size(struct str s);
bool utf8_is_valid(struct str s);
/* How many final bytes (0 to 3) begin a character that more bytes could finish. */
size_t utf8_get_incomplete_tail_size(struct str s);
/* Characters, with each invalid sequence counted as one. */
size_t utf8_count_chars(struct str s);
/* The longest prefix of at most max_bytes that splits no character. */
struct str utf8_truncate(struct str s, size_t max_bytes);

#endif
