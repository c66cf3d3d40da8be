/* Template source to tokens, with Jinja's whitespace control under trim_blocks and lstrip_blocks. */
#ifndef TOKAMAK_TEXT_JINJA_LEXER_H
#define TOKAMAK_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

enum lexeme_kind {
    LEXEME_END,
    LEXEME_DATA,
    LEXEME_PRINT_BEGIN,
    LEXEME_PRINT_END,
    LEXEME_BLOCK_BEGIN,
    LEXEME_BLOCK_END,
    LEXEME_NAME,
    LEXEME_SYMBOL,
    LEXEME_LITERAL,
};

struct lexeme {
    enum lexeme_kind kind;
    uint32_t line;
    struct str text;
    struct value value; /* of a literal */
};

/* An array that ends with LEXEME_END and does not refer to `source`. */
const struct lexeme *jinja_lex(struct jinja *run, struct str source);

#endif
