/* Statements: Jinja's own, its loop controls, and transformers' {% generation %}. A chat template is
 * self-contained, so the tags that load other templates are rejected. */
#include "text/jinja/parser.h"

static struct jinja_node *parse_statements(struct parser *parser);

static void expect_block_end(struct parser *parser)
{
    parser_expect_kind(parser, LEXEME_BLOCK_END, "'%}'");
}

/* From the end of the opening tag to the first word of the tag that closes or divides the block. */
static struct jinja_node *parse_body(struct parser *parser)
{
    parser_accept(parser, ":");
    expect_block_end(parser);
    struct jinja_node *body = parse_statements(parser);
    parser->current += parser->current->kind == LEXEME_BLOCK_BEGIN;
    return body;
}

static struct jinja_node *parse_closed_body(struct parser *parser, const char *closer)
{
    struct jinja_node *body = parse_body(parser);
    parser_expect(parser, closer);
    return body;
}

/* A body that runs as a function, which no break can leave. */
static struct jinja_node *parse_function_body(struct parser *parser, const char *closer)
{
    bool in_loop = parser->in_loop;
    parser->in_loop = false;
    struct jinja_node *body = parse_closed_body(parser, closer);
    parser->in_loop = in_loop;
    return body;
}

static struct jinja_node *parse_variable(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_NAME, nullptr, nullptr);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "a variable's name");
    return node;
}

static struct jinja_node *parse_target(struct parser *parser)
{
    if (!parser_accept(parser, "("))
        return parse_variable(parser);
    jinja_enter_recursion(parser->run);
    struct jinja_node *node = parse_tuple(parser, parse_target);
    jinja_leave_recursion(parser->run);
    parser_expect(parser, ")");
    return node;
}

static struct jinja_node *parse_set_target(struct parser *parser)
{
    struct jinja_node *node = parse_target(parser);
    if (node->kind == NODE_NAME && parser_accept(parser, ".")) {
        node = parser_create_node(parser, NODE_ATTRIBUTE, node, nullptr);
        node->name = parser_expect_kind(parser, LEXEME_NAME, "an attribute's name");
    }
    return node;
}

static struct jinja_node *parse_if(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_IF, nullptr, nullptr);
    struct node_list branches = {};
    bool conditional = parser->conditional;
    parser->conditional = true;
    do {
        node_list_append(
            &branches, parser_create_node(parser, NODE_IF, parse_tuple(parser, parse_disjunction), nullptr));
        branches.last->body = parse_body(parser);
    } while (parser_accept(parser, "elif"));
    if (parser_accept(parser, "else")) {
        node_list_append(&branches, parser_create_node(parser, NODE_IF, nullptr, nullptr));
        branches.last->body = parse_body(parser);
    }
    parser->conditional = conditional;
    parser_expect(parser, "endif");
    node->items = branches.first;
    return node;
}

static struct jinja_node *parse_for(struct parser *parser)
{
    struct jinja_node *node =
        parser_create_node(parser, NODE_FOR, parse_tuple(parser, parse_target), nullptr);
    parser_expect(parser, "in");
    node->b = parse_tuple(parser, parse_disjunction);
    node->c = parser_accept(parser, "if") ? parse_expression(parser) : nullptr;
    node->recursive = parser_accept(parser, "recursive");
    bool in_loop = parser->in_loop;
    parser->in_loop = true;
    node->body = parse_body(parser);
    parser->in_loop = in_loop;
    node->items = parser_accept(parser, "else") ? parse_body(parser) : nullptr;
    parser_expect(parser, "endfor");
    return node;
}

static struct jinja_node *parse_capture(struct parser *parser, struct jinja_node *target,
                                        struct jinja_node *filter, const char *closer)
{
    while (parser_accept(parser, "|"))
        filter = parse_filter(parser, filter);
    struct jinja_node *node = parser_create_node(parser, NODE_CAPTURE, target, filter);
    node->body = parse_closed_body(parser, closer);
    return node;
}

static struct jinja_node *parse_set(struct parser *parser)
{
    struct jinja_node *target = parse_tuple(parser, parse_set_target);
    if (parser_accept(parser, "="))
        return parser_create_node(parser, NODE_SET, target, parse_tuple(parser, parse_expression));
    return parse_capture(parser, target, nullptr, "endset");
}

static struct jinja_node *parse_filter_block(struct parser *parser)
{
    return parse_capture(parser, nullptr, parse_filter(parser, nullptr), "endfilter");
}

static struct jinja_node *parse_with(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_WITH, nullptr, nullptr);
    struct node_list assignments = {};
    while (parser->current->kind != LEXEME_BLOCK_END) {
        if (assignments.first)
            parser_expect(parser, ",");
        struct jinja_node *target = parse_tuple(parser, parse_target);
        parser_expect(parser, "=");
        node_list_append(&assignments,
                         parser_create_node(parser, NODE_SET, target, parse_expression(parser)));
    }
    node->items = assignments.first;
    node->body = parse_closed_body(parser, "endwith");
    return node;
}

/* After the parenthesis. */
static struct jinja_node *parse_parameters(struct parser *parser)
{
    struct node_list parameters = {};
    while (!parser_accept(parser, ")")) {
        if (parameters.first)
            parser_expect(parser, ",");
        bool needs_default = parameters.last && parameters.last->a;
        node_list_append(&parameters, parse_variable(parser));
        if (parser_accept(parser, "="))
            parameters.last->a = parse_expression(parser);
        else if (needs_default)
            parser_fail(parser, "a default value");
    }
    return parameters.first;
}

static void parse_macro_body(struct parser *parser, struct jinja_node *macro, const char *closer)
{
    uint8_t uses = parser->uses;
    parser->uses = 0;
    macro->body = parse_function_body(parser, closer);
    macro->uses = parser->uses;
    parser->uses |= uses;
    for (const struct jinja_node *parameter = macro->items; parameter; parameter = parameter->next)
        macro->uses &= ~((str_is(parameter->name, "varargs") ? USES_VARARGS : 0) |
                         (str_is(parameter->name, "kwargs") ? USES_KWARGS : 0) |
                         (str_is(parameter->name, "caller") ? USES_CALLER : 0));
}

static struct jinja_node *parse_macro(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_MACRO, nullptr, nullptr);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "the macro's name");
    parser_expect(parser, "(");
    node->items = parse_parameters(parser);
    parse_macro_body(parser, node, "endmacro");
    return node;
}

static struct jinja_node *parse_call_block(struct parser *parser)
{
    struct jinja_node *caller = parser_create_node(parser, NODE_MACRO, nullptr, nullptr);
    caller->name = STR("caller");
    caller->items = parser_accept(parser, "(") ? parse_parameters(parser) : nullptr;
    struct jinja_node *node = parser_create_node(parser, NODE_CALL_BLOCK, parse_expression(parser), caller);
    if (node->a->kind != NODE_CALL)
        parser_fail(parser, "a call");
    parse_macro_body(parser, caller, "endcall");
    return node;
}

/* It marks the assistant's text for training. Here it only opens a scope. */
static struct jinja_node *parse_generation(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_WITH, nullptr, nullptr);
    node->body = parse_function_body(parser, "endgeneration");
    return node;
}

/* With no inheritance, a block is rendered inline. */
static struct jinja_node *parse_block(struct parser *parser)
{
    struct jinja_node *node = parser_create_node(parser, NODE_WITH, nullptr, nullptr);
    struct str name = parser_expect_kind(parser, LEXEME_NAME, "the block's name");
    parser_accept(parser, "scoped");
    node->body = parse_function_body(parser, "endblock");
    parser->current += parser->current->kind == LEXEME_NAME && str_equal(parser->current->text, name);
    return node;
}

static struct jinja_node *parse_print(struct parser *parser)
{
    return parser_create_node(parser, NODE_PRINT, parse_expression(parser), nullptr);
}

static struct jinja_node *parse_loop_control(struct parser *parser)
{
    struct str word = parser->current[-1].text;
    struct jinja_node *node =
        parser_create_node(parser, str_is(word, "break") ? NODE_BREAK : NODE_CONTINUE, nullptr, nullptr);
    if (!parser->in_loop)
        jinja_fail(parser->run, "'%.*s' is outside a loop", STR_ARG(word));
    return node;
}

static struct jinja_node *parse_tag(struct parser *parser)
{
    static const struct {
        const char *name;
        struct jinja_node *(*parse)(struct parser *);
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"generation", parse_generation},
        {"block", parse_block},
        {"print", parse_print},
        {"break", parse_loop_control},
        {"continue", parse_loop_control},
    };
    for (size_t i = 0; i < sizeof tags / sizeof *tags; i++)
        if (parser_accept(parser, tags[i].name))
            return tags[i].parse(parser);
    parser->run->line = parser->current->line;
    jinja_fail(parser->run, "unknown tag '%.*s'", EXCERPT(parser->current->text));
}

static bool is_at_body_end(const struct parser *parser)
{
    if (parser->current->kind != LEXEME_BLOCK_BEGIN)
        return parser->current->kind == LEXEME_END;
    struct str word = parser->current[1].text;
    return str_starts_with(word, STR("end")) || str_is(word, "else") || str_is(word, "elif");
}

static struct jinja_node *parse_statement(struct parser *parser)
{
    const struct lexeme *first = parser->current++;
    struct jinja_node *node;
    if (first->kind == LEXEME_BLOCK_BEGIN) {
        node = parse_tag(parser);
        expect_block_end(parser);
    } else if (first->kind == LEXEME_PRINT_BEGIN) {
        node = parser_create_node(parser, NODE_PRINT, parse_tuple(parser, parse_expression), nullptr);
        parser_expect_kind(parser, LEXEME_PRINT_END, "'}}'");
    } else {
        node = parser_create_node(parser, NODE_PRINT,
                                  parser_create_node(parser, NODE_LITERAL, nullptr, nullptr), nullptr);
        node->a->value = value_make_string(first->text);
    }
    return node;
}

static struct jinja_node *parse_statements(struct parser *parser)
{
    struct node_list statements = {};
    jinja_enter_recursion(parser->run);
    while (!is_at_body_end(parser))
        node_list_append(&statements, parse_statement(parser));
    jinja_leave_recursion(parser->run);
    return statements.first;
}

const struct jinja_node *jinja_parse(struct jinja *run, struct str source)
{
    struct parser parser = {.run = run, .current = jinja_lex(run, source)};
    struct jinja_node *statements = parse_statements(&parser);
    if (parser.current->kind != LEXEME_END) {
        run->line = parser.current->line;
        jinja_fail(run, "'%.*s' has no matching opening tag", EXCERPT(parser.current[1].text));
    }
    if (parser.unknown) {
        run->line = parser.unknown->line;
        jinja_fail(run, "there is no filter or test named '%.*s'", EXCERPT(parser.unknown->name));
    }
    shadow_names(run, &statements);
    run->line = 0;
    return statements;
}
