/* What the builder records: an acyclic graph of parts. */
#ifndef TOKAMAK_TEXT_GRAMMAR_PART_H
#define TOKAMAK_TEXT_GRAMMAR_PART_H

#include "text/grammar/token_budget.h"

enum part_kind {
    PART_LITERAL,
    PART_WHITESPACE,
    PART_JSON,
    PART_JSON_OBJECT,
    PART_JSON_UNQUOTED,
    PART_REGEX,
    PART_LITERAL_SET, /* the children are literals */
    PART_TEXT_UNTIL,
    PART_TEXT_WITHOUT,
    PART_TRIGGERED,
    PART_SEQUENCE,
    PART_CHOICE,
    PART_REPEAT,
    PART_MEMBERS, /* the last child is the separator; byte i of the text is 1 if child i is required */
    PART_SCOPE,   /* the text is the label */
};

/* A new field that changes the PDA must also enter grammar_cache_write_key. */
struct grammar_part {
    enum part_kind kind;
    uint32_t index; /* in the builder */
    struct str text;
    const struct json *schema, *root;
    struct grammar_part **children;
    size_t child_count;
    uint32_t min_count, max_count;
    bool is_lenient, is_string_only;
    struct str field;
};

struct grammar_builder {
    const struct grammar_vocab *vocab;
    struct grammar_part **parts;
    size_t part_count, part_capacity;
    struct token_budget token_budget;
};

#endif
