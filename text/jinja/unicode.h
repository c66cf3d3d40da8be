/* Python's view of a string, a sequence of code points, over valid UTF-8. */
#ifndef TOKAMAK_TEXT_JINJA_UNICODE_H
#define TOKAMAK_TEXT_JINJA_UNICODE_H

#include "text/jinja/run.h"

enum strip_side { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 };

enum letter_case {
    CASE_LOWER,
    CASE_UPPER,
    CASE_SWAPPED,
    CASE_FOLDED,
    CASE_CAPITALIZED,
    CASE_TITLE,       /* str.title: a word is a run of cased letters */
    CASE_TITLE_WORDS, /* the filter: a word follows a space, a hyphen or an opening bracket */
};

/* Bytes [from, to). */
struct str pystr_slice_bytes(struct str s, size_t from, size_t to);
/* The character at *offset, or before it, moving *offset over it. */
int32_t pystr_decode_next(struct str s, size_t *offset);
int32_t pystr_decode_previous(struct str s, size_t *offset);
size_t pystr_get_length(struct jinja *run, struct str s);
/* Where character `index` starts; s.size past the end. */
size_t pystr_get_byte_offset(struct jinja *run, struct str s, size_t index);
/* The byte offset of the first, or last, match, or -1. */
ptrdiff_t pystr_find(struct jinja *run, struct str s, struct str needle);
ptrdiff_t pystr_find_last(struct jinja *run, struct str s, struct str needle);
/* `chars` nullptr strips whitespace. */
struct str pystr_strip(struct jinja *run, struct str s, const struct str *chars, enum strip_side side);
struct str pystr_convert_case(struct jinja *run, struct str s, enum letter_case letter_case);
/* Surrogates become U+FFFD. */
void pystr_append_char(struct jinja *run, struct text *text, int32_t code);

bool pychar_is_space(int32_t code);
bool pychar_is_printable(int32_t code);
bool pychar_is_alpha(int32_t code);
bool pychar_is_digit(int32_t code);
bool pychar_is_numeric(int32_t code);
bool pychar_is_alnum(int32_t code);
bool pychar_is_lower(int32_t code);

#endif
