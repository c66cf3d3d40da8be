/* Unescaped characters need no escape in a JSON string, match a pattern's dot, and open no tag. Most tokens
 * contain no other character, so a precomputed mask allows them all wherever any unescaped text may
 * follow. */
#ifndef TOKAMAK_TEXT_GRAMMAR_UNESCAPED_H
#define TOKAMAK_TEXT_GRAMMAR_UNESCAPED_H

#include <stdint.h>

/* A token with more characters is not counted as unescaped. */
enum { UNESCAPED_MAX_LENGTH = 32 };

static inline bool is_unescaped_character(uint32_t code)
{
    return code >= ' ' && code != '"' && code != '\\' && code != '<' && code != '[' && code != 0x2028 &&
           code != 0x2029;
}

/* Whether any code from `first` to `last` is an unescaped character. */
static inline bool has_unescaped_character(uint32_t first, uint32_t last)
{
    for (uint32_t code = first < ' ' ? ' ' : first; code <= last; code++)
        if (is_unescaped_character(code))
            return true;
    return false;
}

#endif
