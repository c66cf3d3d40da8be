/* Builds the grammar of a plan: constraint.c its calls, content and reasoning, and arguments_grammar.c the
 * arguments of one call. */
#ifndef TOKAMAK_TEXT_OUTPUT_PLAN_COMPILER_H
#define TOKAMAK_TEXT_OUTPUT_PLAN_COMPILER_H

#include "text/grammar.h"
#include "text/output/plan.h"

struct plan_compiler {
    struct grammar_builder *builder;
    const struct output_plan *plan;
    const struct json *tools;
    const struct call_syntax *syntax; /* being built */
    struct grammar_part *whitespace;  /* between the parts of a call: nothing, a space or a newline */
    struct grammar_part *id, *index;  /* for the markers' placeholders */
};

#define SEQUENCE(...) GRAMMAR_SEQUENCE(compiler->builder, __VA_ARGS__)
#define CHOICE(...) GRAMMAR_CHOICE(compiler->builder, __VA_ARGS__)

static inline struct grammar_part *add_literal(const struct plan_compiler *compiler, const char *text)
{
    return grammar_add_literal(compiler->builder, str_from(text));
}

static inline struct grammar_part *add_optional(const struct plan_compiler *compiler,
                                                struct grammar_part *part)
{
    return grammar_add_repeat(compiler->builder, part, 0, 1);
}

/* A subset of the texts that marker_match accepts. `name` replaces MARKER_NAME. */
struct grammar_part *plan_compiler_add_marker(const struct plan_compiler *compiler, struct str marker,
                                              struct str name);
/* The arguments of tools[tool_index] in compiler->syntax, and its arguments_close. */
struct grammar_part *plan_compiler_add_arguments(const struct plan_compiler *compiler, size_t tool_index);
/* Whether the JSON array `names` contains the string `name`. */
bool schema_has_name(const struct json *names, struct str name);

static inline struct grammar_part *add_marker(const struct plan_compiler *compiler, const char *marker)
{
    return plan_compiler_add_marker(compiler, str_from(marker), STR(""));
}

#endif
