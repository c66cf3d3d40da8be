/* Each use of a part is emitted into the rule that contains it. Scopes and JSON values are rules that all
 * their uses call.
 *
 * A lenient schema never fails a compilation. Most of its keywords are relaxed one by one where they are
 * read. What shows only later (an exhausted budget, a schema that no value satisfies) repeats the compilation
 * with less of the lenient schemas enforced, at most four times in all. */
#include "text/grammar/compile.h"

#include "text/grammar/encode.h"
#include "text/grammar/members.h"
#include "text/grammar/regex.h"
#include "text/grammar/unescaped.h"
#include "text/grammar/value.h"

#include <stdlib.h>

enum {
    MAX_PART_DEPTH = 200,
    MAX_FUNDED_SCOPES = 1024,
    UNITS_PER_SCOPE = 50000, /* a plain parameter takes about 1,500, and a new pair of bounds up to 40,000 */
};

/* What one attempt passes to the next. */
struct relaxation {
    enum enforcement lenient_enforcement;
    bool *is_unsatisfiable; /* by part index: a lenient schema that is replaced by any value */
    bool has_unsatisfiable;
    bool has_lenient_schema;
};

/* A use of a JSON part or of a strict scope, which must match something. */
struct schema_use {
    const struct grammar_part *part, *scope;
    uint32_t start;
};

struct compiler {
    const struct grammar_builder *builder;
    struct relaxation *relaxation;
    struct workspace workspace;
    struct pda pda;
    struct translator translator;
    const struct grammar_part *scope;       /* being emitted, or nullptr */
    const struct grammar_part *error_scope; /* in which the first error arose, or nullptr */
    uint32_t *scope_rules;                  /* by part index; NODE_DEAD until emitted */
    size_t scope_count;
    struct schema_use *schema_uses;
    size_t schema_use_count, schema_use_capacity;
};

/* Any bytes, with one node for each length of delimiter prefix matched. The complete delimiter leads to
 * `on_delimiter`; before it, the text may end and continue at `on_end`. */
static uint32_t emit_free_text(struct pda *pda, struct str delimiter, uint32_t on_delimiter, uint32_t on_end)
{
    uint32_t codes[GRAMMAR_MAX_DELIMITER_BYTES], start = pda->node_count;
    bool allows_any_unescaped = !delimiter.size;
    for (size_t i = 0; i < delimiter.size; i++) {
        codes[i] = (uint8_t)delimiter.data[i];
        allows_any_unescaped |= !is_unescaped_character(codes[i]);
    }
    const struct dfa *search = delimiter.size ? dfa_build_until(pda->workspace, codes, delimiter.size)
                                              : dfa_build_length_range(pda->workspace, 0, DFA_NONE);
    for (uint32_t matched = 0; matched < delimiter.size || matched == 0; matched++) {
        struct byte_table table;
        struct pda_edge edges[256];
        for (uint32_t byte = 0; byte < 256; byte++) {
            uint32_t state = dfa_get_next_state(search, matched, byte);
            table.targets[byte] = state && state == delimiter.size ? on_delimiter : start + state;
        }
        uint32_t node = pda_add_node(pda);
        pda_set_edges(pda, node, edges, byte_table_get_edges(&table, edges));
        pda_set_next(pda, node, on_end);
        pda->nodes[node].allows_special_tokens = true;
        pda->nodes[node].unescaped_min_run = matched == 0 && allows_any_unescaped ? UNESCAPED_MAX_LENGTH : 0;
    }
    return pda->workspace->failed ? NODE_DEAD : start;
}

/* Adds the part's schema to `constraints`, unless an earlier attempt has given it up. */
static void add_part_schema(struct compiler *compiler, const struct grammar_part *part,
                            struct u32_list *constraints)
{
    struct relaxation *relaxation = compiler->relaxation;
    struct schema_document document = {.root = part->root ? part->root : part->schema,
                                       .scope = compiler->scope};
    if (compiler->scope && compiler->scope->is_lenient) {
        relaxation->has_lenient_schema = true;
        document.enforcement =
            relaxation->is_unsatisfiable[part->index] ? ENFORCE_NOTHING : relaxation->lenient_enforcement;
    }
    if (document.enforcement != ENFORCE_NOTHING)
        u32_list_push(constraints, schemas_parse(&compiler->translator.schemas, part->schema, &document));
}

static void record_schema_use(struct compiler *compiler, const struct grammar_part *part, uint32_t start)
{
    MEMORY_RESERVE(compiler->schema_uses, compiler->schema_use_capacity, compiler->schema_use_count + 1);
    compiler->schema_uses[compiler->schema_use_count++] = (struct schema_use){part, compiler->scope, start};
}

static uint32_t emit_json(struct compiler *compiler, const struct grammar_part *part, uint32_t next)
{
    struct translator *translator = &compiler->translator;
    struct u32_list constraints = {};
    if (part->schema)
        add_part_schema(compiler, part, &constraints);
    if (part->kind == PART_JSON_OBJECT)
        u32_list_push(&constraints, schemas_add_type_schema(&translator->schemas, TYPE_OBJECT));
    /* Ending the rule here makes the start node's liveness depend on the schema alone. */
    uint32_t start = part->kind == PART_JSON_UNQUOTED
                         ? translator_emit_unquoted_value(translator, &constraints, part->text,
                                                          part->is_string_only, NODE_RETURN)
                         : translator_emit_value(translator, &constraints, TYPE_ANY, NODE_RETURN);
    u32_list_deinit(&constraints);
    record_schema_use(compiler, part, start);
    return pda_add_call(&compiler->pda, start, next);
}

static uint32_t emit_dfa(struct pda *pda, const struct dfa *dfa, uint32_t next)
{
    return pda_add_call(pda, encode_unquoted_text(pda, (struct language){dfa, 0, DFA_NONE}, STR("")), next);
}

static uint32_t emit_literal_set(struct pda *pda, const struct grammar_part *part, uint32_t next)
{
    struct str *words = memory_alloc(part->child_count, sizeof *words);
    for (size_t i = 0; i < part->child_count; i++)
        words[i] = part->children[i]->text;
    const struct dfa *dfa = dfa_build_word_set(pda->workspace, words, part->child_count);
    free(words);
    return emit_dfa(pda, dfa, next);
}

static uint32_t emit_part(struct compiler *compiler, const struct grammar_part *part, uint32_t next,
                          uint32_t depth);

/* One iteration of a repeat or of triggered text: `next_iteration` follows it, and `next` follows the
 * loop. */
static uint32_t emit_iteration(struct compiler *compiler, const struct grammar_part *part,
                               uint32_t next_iteration, uint32_t next, uint32_t depth)
{
    uint32_t body = emit_part(compiler, part->children[0], next_iteration, depth);
    return part->kind == PART_TRIGGERED ? emit_free_text(&compiler->pda, part->text, body, next)
                                        : pda_add_branch(&compiler->pda, body, next);
}

static uint32_t emit_loop(struct compiler *compiler, const struct grammar_part *part, uint32_t next,
                          uint32_t depth)
{
    uint32_t start = next;
    if (part->max_count == GRAMMAR_UNBOUNDED) {
        start = pda_add_node(&compiler->pda);
        pda_set_next(&compiler->pda, start, emit_iteration(compiler, part, start, next, depth));
    } else {
        for (uint32_t i = part->min_count; i < part->max_count && !compiler->workspace.failed; i++)
            start = emit_iteration(compiler, part, start, next, depth);
    }
    for (uint32_t i = 0; i < part->min_count && !compiler->workspace.failed; i++)
        start = emit_part(compiler, part->children[0], start, depth);
    return part->min_count > part->max_count ? NODE_DEAD : start;
}

struct member_parts {
    struct compiler *compiler;
    const struct grammar_part *part;
    uint32_t depth;
};

static bool is_required_part(void *context, size_t index)
{
    return ((struct member_parts *)context)->part->text.data[index];
}

static uint32_t emit_member_part(void *context, size_t index, uint32_t next)
{
    struct member_parts *members = context;
    return emit_part(members->compiler, members->part->children[index], next, members->depth);
}

static uint32_t emit_separator_part(void *context, uint32_t next)
{
    return emit_member_part(context, ((struct member_parts *)context)->part->child_count - 1, next);
}

/* As a rule, so that each use starts with an empty member set. */
static uint32_t emit_members(struct compiler *compiler, const struct grammar_part *part, uint32_t next,
                             uint32_t depth)
{
    struct pda *pda = &compiler->pda;
    struct member_list list = {
        .context = &(struct member_parts){compiler, part, depth},
        .count = part->child_count - 1,
        .max_extra_count = COUNT_UNLIMITED,
        .is_required = is_required_part,
        .emit_member = emit_member_part,
        .emit_separator = emit_separator_part,
    };
    uint32_t members = pda_add_call(pda, members_emit(pda, &list, NODE_RETURN), next);
    return str_find(part->text, STR("\1")) < 0 ? pda_add_branch(pda, next, members) : members;
}

static uint32_t emit_scope(struct compiler *compiler, const struct grammar_part *part, uint32_t next,
                           uint32_t depth)
{
    uint32_t *rule = &compiler->scope_rules[part->index];
    if (*rule == NODE_DEAD) {
        const struct grammar_part *outer_scope = compiler->scope;
        if (compiler->scope_count++ < MAX_FUNDED_SCOPES)
            compiler->workspace.extra_units += UNITS_PER_SCOPE;
        compiler->scope = part;
        *rule = pda_add_node(&compiler->pda);
        pda_set_next(&compiler->pda, *rule, emit_part(compiler, part->children[0], NODE_RETURN, depth));
        if (!part->is_lenient)
            record_schema_use(compiler, part, *rule);
        compiler->scope = outer_scope;
        if (compiler->workspace.failed && !compiler->workspace.is_exhausted && !compiler->error_scope)
            compiler->error_scope = part;
    }
    return pda_add_call(&compiler->pda, *rule, next);
}

static void validate_delimiter(struct workspace *workspace, const struct grammar_part *part)
{
    bool is_required =
        part->kind == PART_JSON_UNQUOTED || part->kind == PART_TEXT_UNTIL || part->kind == PART_TRIGGERED;
    if ((is_required && !part->text.size) ||
        ((is_required || part->kind == PART_TEXT_WITHOUT) && part->text.size > GRAMMAR_MAX_DELIMITER_BYTES))
        workspace_fail(workspace, "a delimiter must have 1 to %d bytes, got %zu", GRAMMAR_MAX_DELIMITER_BYTES,
                       part->text.size);
}

static uint32_t emit_part(struct compiler *compiler, const struct grammar_part *part, uint32_t next,
                          uint32_t depth)
{
    struct pda *pda = &compiler->pda;
    if (++depth > MAX_PART_DEPTH)
        workspace_fail(&compiler->workspace, "the grammar's parts nest more than %d deep", MAX_PART_DEPTH);
    validate_delimiter(&compiler->workspace, part);
    if (!workspace_charge(&compiler->workspace, 1))
        return NODE_DEAD;
    switch (part->kind) {
    case PART_LITERAL:
        return pda_add_marker(pda, part->text, next);
    case PART_WHITESPACE:
        return pda_add_whitespace(pda, next);
    case PART_REGEX:
        return emit_dfa(pda, regex_compile(pda->workspace, part->text, REGEX_FULL_MATCH), next);
    case PART_LITERAL_SET:
        return emit_literal_set(pda, part, next);
    case PART_MEMBERS:
        return emit_members(compiler, part, next, depth);
    case PART_SCOPE:
        return emit_scope(compiler, part, next, depth);
    case PART_TEXT_UNTIL:
        return emit_free_text(pda, part->text, next, NODE_DEAD);
    case PART_TEXT_WITHOUT:
        return emit_free_text(pda, part->text, NODE_DEAD, next);
    case PART_SEQUENCE:
        for (size_t i = part->child_count; i-- > 0;)
            next = emit_part(compiler, part->children[i], next, depth);
        return next;
    case PART_CHOICE: {
        uint32_t start = NODE_DEAD;
        for (size_t i = 0; i < part->child_count; i++)
            start = pda_add_branch(pda, start, emit_part(compiler, part->children[i], next, depth));
        return start;
    }
    case PART_TRIGGERED:
    case PART_REPEAT:
        return emit_loop(compiler, part, next, depth);
    default:
        return emit_json(compiler, part, next);
    }
}

/* After pruning. An unsatisfiable lenient schema is recorded for the next attempt. */
static void check_satisfiability(struct compiler *compiler, uint32_t start)
{
    for (size_t i = 0; i < compiler->schema_use_count; i++) {
        const struct schema_use *use = &compiler->schema_uses[i];
        bool is_lenient = use->scope && use->scope->is_lenient;
        /* An unquoted value is one member, which its enclosing parts may leave out. */
        if (pda_is_live(&compiler->pda, use->start) || (use->part->kind == PART_JSON_UNQUOTED && !is_lenient))
            continue;
        if (is_lenient)
            compiler->relaxation->is_unsatisfiable[use->part->index] = true;
        else if (!compiler->error_scope)
            compiler->error_scope = use->scope;
        compiler->relaxation->has_unsatisfiable |= is_lenient;
        workspace_fail(&compiler->workspace, "no value satisfies the schema");
    }
    if (!pda_is_live(&compiler->pda, start))
        workspace_fail(&compiler->workspace, "no text satisfies the grammar");
}

/* Returns the scope that the error belongs to, or nullptr. */
static const struct grammar_part *report_error(const struct compiler *compiler, struct error *error)
{
    const struct grammar_part *scope = compiler->translator.schemas.error_scope;
    scope = scope ? scope : compiler->error_scope;
    *error = compiler->workspace.error;
    if (scope && scope->text.size)
        error_wrap(error, "%.*s", STR_ARG(scope->text));
    if (scope && scope->field.size)
        error_wrap_field(error, scope->field.data);
    return scope;
}

enum attempt_result { ATTEMPT_SUCCEEDED, ATTEMPT_FAILED, ATTEMPT_NEEDS_RELAXATION };

static enum attempt_result attempt_compilation(struct compiler *compiler, const struct grammar_part *root,
                                               uint32_t *start, struct error *error)
{
    pda_init(&compiler->pda, &compiler->workspace);
    translator_init(&compiler->translator, &compiler->pda);
    compiler->scope_rules = memory_alloc(compiler->builder->part_count, sizeof *compiler->scope_rules);
    *start = emit_part(compiler, root, NODE_RETURN, 0);
    translator_finish(&compiler->translator);
    if (!compiler->workspace.failed) {
        pda_prune(&compiler->pda);
        check_satisfiability(compiler, *start);
    }
    enum attempt_result result = ATTEMPT_SUCCEEDED;
    if (compiler->workspace.failed) {
        const struct grammar_part *scope = report_error(compiler, error);
        bool is_strict_error = scope && !scope->is_lenient && !compiler->workspace.is_exhausted;
        result = compiler->relaxation->has_lenient_schema && !is_strict_error ? ATTEMPT_NEEDS_RELAXATION
                                                                              : ATTEMPT_FAILED;
        pda_deinit(&compiler->pda);
    }
    free(compiler->scope_rules);
    free(compiler->schema_uses);
    translator_deinit(&compiler->translator);
    workspace_deinit(&compiler->workspace);
    return result;
}

bool compile_parts(const struct grammar_builder *builder, const struct grammar_part *root, struct pda *pda,
                   uint32_t *start, struct error *error)
{
    struct relaxation relaxation = {.lenient_enforcement = ENFORCE_SUPPORTED,
                                    .is_unsatisfiable = memory_alloc(builder->part_count, sizeof(bool))};
    enum attempt_result result = ATTEMPT_NEEDS_RELAXATION;
    while (result == ATTEMPT_NEEDS_RELAXATION && relaxation.lenient_enforcement <= ENFORCE_NOTHING) {
        struct compiler compiler = {.builder = builder, .relaxation = &relaxation};
        bool had_unsatisfiable = relaxation.has_unsatisfiable;
        result = attempt_compilation(&compiler, root, start, error);
        if (result == ATTEMPT_SUCCEEDED) {
            *pda = compiler.pda;
            pda->workspace = nullptr;
        }
        relaxation.lenient_enforcement += relaxation.has_unsatisfiable == had_unsatisfiable;
    }
    free(relaxation.is_unsatisfiable);
    return result == ATTEMPT_SUCCEEDED;
}
