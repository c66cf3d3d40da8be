/* A small tokenizer in the style of Llama 2, but with no leading space: every byte, and some words. */
#ifndef TOKAMAK_TESTS_TEXT_TOY_TOKENIZER_H
#define TOKAMAK_TESTS_TEXT_TOY_TOKENIZER_H

#include "text/tokenizer.h"

/* Byte b has the id b. "<s>" and "<call>" are special. */
struct tokenizer *toy_tokenizer_create(void);
/* Deinitializes `json`, the text of a tokenizer.json. Fails the test if it does not parse. */
struct tokenizer *parse_test_tokenizer(struct buf *json);

#endif
