/* Shorthand for the tests of templates and output, in whose JSON a backquote stands for a double quote. */
#ifndef TOKAMAK_TESTS_TEXT_TEMPLATE_SUPPORT_H
#define TOKAMAK_TESTS_TEXT_TEMPLATE_SUPPORT_H

#include "base/json.h"
#include "text/template.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define USER_MESSAGES "`messages`: [{`role`: `user`, `content`: `hi`}]"
#define TURNS "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"

/* The caller frees both results. */
char *requote(const char *text);
struct json *parse_requoted(const char *text);

/* The members of a chat body, with a generation prompt unless it says otherwise, at noon of 2026-01-15. */
struct template_request make_template_request(const struct json *body);

/* `expected` is the prompt for `body` or, after "error: ", a part of the message. Destroys the template. */
void check_template(struct chat_template *chat, const char *body, const char *expected);
void check_source(const char *source, const char *body, const char *expected);

#endif
