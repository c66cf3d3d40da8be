/* The values of `format`, as patterns. Each allows the common forms, and none that its standard forbids. */
#ifndef TOKAMAK_TEXT_GRAMMAR_FORMATS_H
#define TOKAMAK_TEXT_GRAMMAR_FORMATS_H

#include "base/str.h"

#include <stdint.h>

struct string_format {
    const char *name;
    const char *pattern;
    uint32_t max_length; /* 0: none */
};

/* nullptr for an unknown name. */
const struct string_format *string_format_find(struct str name);

#endif
