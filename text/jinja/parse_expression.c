/* Expressions, by recursive descent with Jinja's precedence, which is not Python's: `~` binds tighter
 * than `+`, `**` groups to the left, and a sign binds tighter than a filter. */
#include "text/jinja/builtin.h"
#include "text/jinja/parser.h"

enum precedence {
    PRECEDENCE_COMPARE,
    PRECEDENCE_ADDITIVE,
    PRECEDENCE_CONCAT,
    PRECEDENCE_MULTIPLICATIVE,
    PRECEDENCE_POWER,
    PRECEDENCE_UNARY
};

static const struct {
    const char *symbol;
    enum precedence precedence;
    enum operation operation;
} operators[] = {
    {"==", PRECEDENCE_COMPARE, OP_EQUAL},
    {"!=", PRECEDENCE_COMPARE, OP_NOT_EQUAL},
    {"<", PRECEDENCE_COMPARE, OP_LESS},
    {"<=", PRECEDENCE_COMPARE, OP_LESS_EQUAL},
    {">", PRECEDENCE_COMPARE, OP_GREATER},
    {">=", PRECEDENCE_COMPARE, OP_GREATER_EQUAL},
    {"in", PRECEDENCE_COMPARE, OP_IN},
    {"+", PRECEDENCE_ADDITIVE, OP_ADD},
    {"-", PRECEDENCE_ADDITIVE, OP_SUBTRACT},
    {"~", PRECEDENCE_CONCAT, OP_CONCAT},
    {"*", PRECEDENCE_MULTIPLICATIVE, OP_MULTIPLY},
    {"/", PRECEDENCE_MULTIPLICATIVE, OP_DIVIDE},
    {"//", PRECEDENCE_MULTIPLICATIVE, OP_FLOOR_DIVIDE},
    {"%", PRECEDENCE_MULTIPLICATIVE, OP_MODULO},
    {"**", PRECEDENCE_POWER, OP_POWER},
};

void node_list_append(struct node_list *list, struct jinja_node *node)
{
    if (list->last)
        list->last->next = node;
    else
        list->first = node;
    list->last = node;
}

struct jinja_node *parser_create_node(struct parser *parser, enum node_kind kind, struct jinja_node *a,
                                      struct jinja_node *b)
{
    struct jinja_node *node = jinja_alloc(parser->run, 1, sizeof *node);
    *node = (struct jinja_node){.kind = kind, .line = a ? a->line : parser->current->line, .a = a, .b = b};
    parser->run->line = parser->current->line;
    return node;
}

static bool is_word(const struct lexeme *lexeme, const char *word)
{
    return (lexeme->kind == LEXEME_NAME || lexeme->kind == LEXEME_SYMBOL) && str_is(lexeme->text, word);
}

bool parser_is_at(const struct parser *parser, const char *word)
{
    return is_word(parser->current, word);
}

bool parser_accept(struct parser *parser, const char *word)
{
    bool matched = parser_is_at(parser, word);
    parser->current += matched;
    return matched;
}

void parser_fail(struct parser *parser, const char *expected)
{
    parser->run->line = parser->current->line;
    jinja_fail(parser->run, "expected %s before '%.*s'", expected, EXCERPT(parser->current->text));
}

void parser_expect(struct parser *parser, const char *word)
{
    if (parser_accept(parser, word))
        return;
    struct text quoted = {};
    text_printf(parser->run, &quoted, "'%s'", word);
    parser_fail(parser, quoted.data);
}

struct str parser_expect_kind(struct parser *parser, enum lexeme_kind kind, const char *description)
{
    if (parser->current->kind != kind)
        parser_fail(parser, description);
    return (parser->current++)->text;
}

static struct jinja_node *create_literal(struct parser *parser, struct value value)
{
    struct jinja_node *node = parser_create_node(parser, NODE_LITERAL, nullptr, nullptr);
    node->value = value;
    return node;
}

static bool is_at_string(const struct parser *parser)
{
    return parser->current->kind == LEXEME_LITERAL && parser->current->value.kind == VALUE_STRING;
}

/* Consumes the comma between two items of a bracketed list, or `closer`. True if another item follows. */
static bool advance_to_next_item(struct parser *parser, const struct node_list *list, const char *closer)
{
    if (list->first && !parser_is_at(parser, closer))
        parser_expect(parser, ",");
    return !parser_accept(parser, closer);
}

static struct jinja_node *parse_collection(struct parser *parser, enum node_kind kind, const char *closer)
{
    struct jinja_node *node = parser_create_node(parser, kind, nullptr, nullptr);
    struct node_list items = {};
    while (advance_to_next_item(parser, &items, closer)) {
        node_list_append(&items, parse_expression(parser));
        if (kind == NODE_DICT) {
            parser_expect(parser, ":");
            node_list_append(&items, parse_expression(parser));
        }
    }
    node->items = items.first;
    return node;
}

static struct jinja_node *parse_name(struct parser *parser)
{
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return create_literal(parser, value_make_bool(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return create_literal(parser, value_make_bool(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return create_literal(parser, value_make_none());
    parser->uses |= (parser_is_at(parser, "varargs") ? USES_VARARGS : 0) |
                    (parser_is_at(parser, "kwargs") ? USES_KWARGS : 0) |
                    (parser_is_at(parser, "caller") ? USES_CALLER : 0);
    struct jinja_node *node = parser_create_node(parser, NODE_NAME, nullptr, nullptr);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "an expression");
    return node;
}

static struct jinja_node *parse_primary(struct parser *parser)
{
    if (is_at_string(parser)) {
        struct text text = {};
        while (is_at_string(parser))
            text_append(parser->run, &text, (parser->current++)->text);
        return create_literal(parser, value_make_string(text_to_str(&text)));
    }
    if (parser->current->kind == LEXEME_LITERAL)
        return create_literal(parser, (parser->current++)->value);
    if (parser_accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{"))
        return parse_collection(parser, NODE_DICT, "}");
    if (!parser_accept(parser, "("))
        return parse_name(parser);
    struct jinja_node *node = parser_is_at(parser, ")")
                                  ? parser_create_node(parser, NODE_TUPLE, nullptr, nullptr)
                                  : parse_tuple(parser, parse_expression);
    parser_expect(parser, ")");
    return node;
}

static struct jinja_node *parse_argument(struct parser *parser, bool *named)
{
    if (parser_accept(parser, "*"))
        return parser_create_node(parser, NODE_SPREAD, parse_expression(parser), nullptr);
    if (parser_accept(parser, "**")) {
        *named = true;
        return parser_create_node(parser, NODE_SPREAD_DICT, parse_expression(parser), nullptr);
    }
    if (parser->current->kind != LEXEME_NAME || !is_word(parser->current + 1, "=")) {
        if (*named)
            parser_fail(parser, "a keyword argument");
        return parse_expression(parser);
    }
    struct str name = parser->current->text;
    parser->current += 2;
    *named = true;
    struct jinja_node *node = parser_create_node(parser, NODE_KEYWORD, parse_expression(parser), nullptr);
    node->name = name;
    return node;
}

/* After the parenthesis. */
static struct jinja_node *parse_arguments(struct parser *parser, struct jinja_node *call)
{
    struct node_list arguments = {};
    bool named = false;
    while (advance_to_next_item(parser, &arguments, ")"))
        node_list_append(&arguments, parse_argument(parser, &named));
    call->items = arguments.first;
    return call;
}

static struct jinja_node *parse_bound(struct parser *parser)
{
    bool omitted = parser_is_at(parser, ":") || parser_is_at(parser, "]");
    return omitted ? create_literal(parser, value_make_none()) : parse_expression(parser);
}

static struct jinja_node *parse_subscript(struct parser *parser, struct jinja_node *operand)
{
    struct jinja_node *start = parser_is_at(parser, ":") ? create_literal(parser, value_make_none())
                                                         : parse_tuple(parser, parse_expression);
    struct jinja_node *node = parser_create_node(parser, NODE_ITEM, operand, start);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->b = nullptr;
        node->items = start;
        start->next = parse_bound(parser);
        start->next->next =
            parser_accept(parser, ":") ? parse_bound(parser) : create_literal(parser, value_make_none());
    }
    parser_expect(parser, "]");
    return node;
}

static struct jinja_node *parse_postfix(struct parser *parser, struct jinja_node *node)
{
    for (;;) {
        if (parser_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (parser_accept(parser, "(")) {
            node = parse_arguments(parser, parser_create_node(parser, NODE_CALL, node, nullptr));
        } else if (!parser_accept(parser, ".")) {
            return node;
        } else if (parser->current->kind == LEXEME_LITERAL && parser->current->value.kind == VALUE_INT) {
            node = parser_create_node(parser, NODE_ITEM, node, parse_primary(parser));
        } else {
            node = parser_create_node(parser, NODE_ATTRIBUTE, node, nullptr);
            node->name = parser_expect_kind(parser, LEXEME_NAME, "an attribute's name");
        }
    }
}

static struct jinja_node *parse_builtin_name(struct parser *parser, enum node_kind kind,
                                             struct jinja_node *operand)
{
    struct jinja_node *node = parser_create_node(parser, kind, operand, nullptr);
    node->name = parser_expect_kind(parser, LEXEME_NAME, "the name of a filter or test");
    node->builtin = kind == NODE_FILTER ? jinja_find_filter(node->name) : jinja_find_test(node->name);
    if (!node->builtin && !parser->conditional && !parser->unknown)
        parser->unknown = node;
    return node;
}

struct jinja_node *parse_filter(struct parser *parser, struct jinja_node *operand)
{
    struct jinja_node *node = parse_builtin_name(parser, NODE_FILTER, operand);
    return parser_accept(parser, "(") ? parse_arguments(parser, node) : node;
}

/* A test may take one argument with no parentheses: `n is divisibleby 3`. */
static bool is_at_test_argument(const struct parser *parser)
{
    if (parser->current->kind == LEXEME_NAME)
        return !parser_is_at(parser, "else") && !parser_is_at(parser, "or") && !parser_is_at(parser, "and");
    return parser->current->kind == LEXEME_LITERAL || parser_is_at(parser, "[") || parser_is_at(parser, "{");
}

static struct jinja_node *parse_test(struct parser *parser, struct jinja_node *operand)
{
    bool negated = parser_accept(parser, "not");
    struct jinja_node *node = parse_builtin_name(parser, NODE_TEST, operand);
    if (parser_accept(parser, "("))
        parse_arguments(parser, node);
    else if (is_at_test_argument(parser))
        node->items = parse_postfix(parser, parse_primary(parser));
    return negated ? parser_create_node(parser, NODE_NOT, node, nullptr) : node;
}

static struct jinja_node *parse_signed(struct parser *parser)
{
    jinja_enter_recursion(parser->run);
    struct jinja_node *node;
    bool negative = parser_accept(parser, "-");
    if (negative || parser_accept(parser, "+")) {
        node = parser_create_node(parser, NODE_SIGN, parse_signed(parser), nullptr);
        node->operation = negative ? OP_SUBTRACT : OP_ADD;
    } else {
        node = parse_postfix(parser, parse_primary(parser));
    }
    jinja_leave_recursion(parser->run);
    return node;
}

static struct jinja_node *parse_filtered(struct parser *parser)
{
    struct jinja_node *node = parse_signed(parser);
    for (;;) {
        if (parser_accept(parser, "|"))
            node = parse_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_arguments(parser, parser_create_node(parser, NODE_CALL, node, nullptr));
        else
            return node;
    }
}

static bool accept_operator(struct parser *parser, enum precedence precedence, enum operation *operation)
{
    if (precedence == PRECEDENCE_COMPARE && parser_is_at(parser, "not") &&
        is_word(parser->current + 1, "in")) {
        parser->current += 2;
        *operation = OP_NOT_IN;
        return true;
    }
    for (size_t i = 0; i < sizeof operators / sizeof *operators; i++) {
        if (operators[i].precedence == precedence && parser_accept(parser, operators[i].symbol)) {
            *operation = operators[i].operation;
            return true;
        }
    }
    return false;
}

static struct jinja_node *parse_binary(struct parser *parser, enum precedence precedence)
{
    if (precedence == PRECEDENCE_UNARY)
        return parse_filtered(parser);
    jinja_enter_recursion(parser->run);
    struct jinja_node *node = parse_binary(parser, precedence + 1);
    for (enum operation operation; accept_operator(parser, precedence, &operation);) {
        node = parser_create_node(parser, NODE_BINARY, node, parse_binary(parser, precedence + 1));
        node->operation = operation;
    }
    jinja_leave_recursion(parser->run);
    return node;
}

static struct jinja_node *parse_comparison(struct parser *parser)
{
    struct jinja_node *node = parse_binary(parser, PRECEDENCE_ADDITIVE);
    struct node_list links = {};
    for (enum operation operation; accept_operator(parser, PRECEDENCE_COMPARE, &operation);) {
        struct jinja_node *link =
            parser_create_node(parser, NODE_BINARY, nullptr, parse_binary(parser, PRECEDENCE_ADDITIVE));
        link->operation = operation;
        node_list_append(&links, link);
    }
    if (!links.first)
        return node;
    node = parser_create_node(parser, NODE_COMPARE, node, nullptr);
    node->items = links.first;
    return node;
}

static struct jinja_node *parse_negation(struct parser *parser)
{
    size_t count = 0;
    while (parser_accept(parser, "not"))
        count++;
    struct jinja_node *node = parse_comparison(parser);
    for (; count > 0; count--)
        node = parser_create_node(parser, NODE_NOT, node, nullptr);
    return node;
}

static struct jinja_node *parse_conjunction(struct parser *parser)
{
    struct jinja_node *node = parse_negation(parser);
    while (parser_accept(parser, "and"))
        node = parser_create_node(parser, NODE_AND, node, parse_negation(parser));
    return node;
}

struct jinja_node *parse_disjunction(struct parser *parser)
{
    struct jinja_node *node = parse_conjunction(parser);
    while (parser_accept(parser, "or"))
        node = parser_create_node(parser, NODE_OR, node, parse_conjunction(parser));
    return node;
}

struct jinja_node *parse_expression(struct parser *parser)
{
    jinja_enter_recursion(parser->run);
    const struct jinja_node *unknown = parser->unknown;
    struct jinja_node *node = parse_disjunction(parser);
    while (parser_accept(parser, "if")) {
        node = parser_create_node(parser, NODE_CONDITIONAL, node, parse_disjunction(parser));
        node->c = parser_accept(parser, "else") ? parse_expression(parser) : nullptr;
        parser->unknown = unknown;
    }
    jinja_leave_recursion(parser->run);
    return node;
}

static bool is_at_tuple_end(const struct parser *parser)
{
    return parser->current->kind == LEXEME_BLOCK_END || parser->current->kind == LEXEME_PRINT_END ||
           parser_is_at(parser, ")") || parser_is_at(parser, "in") || parser_is_at(parser, "recursive");
}

struct jinja_node *parse_tuple(struct parser *parser, struct jinja_node *(*element)(struct parser *))
{
    struct node_list items = {};
    node_list_append(&items, element(parser));
    if (!parser_is_at(parser, ","))
        return items.first;
    while (parser_accept(parser, ",") && !is_at_tuple_end(parser))
        node_list_append(&items, element(parser));
    struct jinja_node *node = parser_create_node(parser, NODE_TUPLE, nullptr, nullptr);
    node->items = items.first;
    return node;
}
