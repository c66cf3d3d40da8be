/* Jinja's tests: `value is name`. */
#include "text/jinja/builtin.h"

#define KIND(kind) (1 << (kind))

enum {
    NUMBERS = KIND(VALUE_BOOL) | KIND(VALUE_INT) | KIND(VALUE_FLOAT),
    /* Jinja's undefined has a length and a subscript and can be called, if only to fail. */
    SEQUENCES = KIND(VALUE_UNDEFINED) | KIND(VALUE_STRING) | KIND(VALUE_LIST) | KIND(VALUE_TUPLE) |
                KIND(VALUE_RANGE) | KIND(VALUE_DICT),
    CALLABLES = KIND(VALUE_UNDEFINED) | KIND(VALUE_LOOP) | KIND(VALUE_MACRO) | KIND(VALUE_FUNCTION),
};

/* The variant is a set of kinds. */
static struct value test_kind(const struct builtin_call *call)
{
    bool is_big_integer = call->self.kind == VALUE_FLOAT && call->self.digits;
    return value_make_bool(call->variant & KIND(is_big_integer ? VALUE_INT : call->self.kind));
}

static struct value test_truth(const struct builtin_call *call)
{
    return value_make_bool(value_is_identical(call->self, value_make_bool(call->variant)));
}

static struct value test_iterable(const struct builtin_call *call)
{
    return value_make_bool(value_is_iterable(call->self));
}

static struct value test_escaped(const struct builtin_call *call)
{
    return value_make_bool(call->self.markup);
}

static struct value test_same(const struct builtin_call *call)
{
    return value_make_bool(value_is_identical(call->self, call->arg[0]));
}

static struct value test_operation(const struct builtin_call *call)
{
    return value_apply_operator(call->run, (enum operation)call->variant, call->self, call->arg[0]);
}

/* The variant is the remainder; the divisor is 2 unless given. */
static struct value test_remainder(const struct builtin_call *call)
{
    struct value divisor = call->arg[0].kind == VALUE_ABSENT ? value_make_int(2) : call->arg[0];
    struct value remainder = value_apply_operator(call->run, OP_MODULO, call->self, divisor);
    return value_make_bool(value_is_equal(call->run, remainder, value_make_int(call->variant)));
}

static struct value test_case(const struct builtin_call *call)
{
    return jinja_call_string_method(call, call->variant ? "isupper" : "islower");
}

static struct value test_exists(const struct builtin_call *call)
{
    value_expect_hashable(call->run, call->self);
    return value_make_bool(call->self.kind == VALUE_STRING &&
                           (call->variant ? jinja_find_test : jinja_find_filter)(call->self.string));
}

const struct builtin jinja_tests[] = {
    {"defined", test_kind, ~KIND(VALUE_UNDEFINED), 0, {}},
    {"undefined", test_kind, KIND(VALUE_UNDEFINED), 0, {}},
    {"none", test_kind, KIND(VALUE_NONE), 0, {}},
    {"boolean", test_kind, KIND(VALUE_BOOL), 0, {}},
    {"integer", test_kind, KIND(VALUE_INT), 0, {}},
    {"float", test_kind, KIND(VALUE_FLOAT), 0, {}},
    {"number", test_kind, NUMBERS, 0, {}},
    {"string", test_kind, KIND(VALUE_STRING), 0, {}},
    {"mapping", test_kind, KIND(VALUE_DICT), 0, {}},
    {"sequence", test_kind, SEQUENCES, 0, {}},
    {"callable", test_kind, CALLABLES, 0, {}},
    {"iterable", test_iterable, 0, 0, {}},
    {"escaped", test_escaped, 0, 0, {}},
    {"true", test_truth, true, 0, {}},
    {"false", test_truth, false, 0, {}},
    {"sameas", test_same, 0, 1, {"other"}},
    {"odd", test_remainder, 1, 0, {}},
    {"even", test_remainder, 0, 0, {}},
    {"divisibleby", test_remainder, 0, 1, {"num"}},
    {"lower", test_case, false, 0, {}},
    {"upper", test_case, true, 0, {}},
    {"filter", test_exists, false, 0, {}},
    {"test", test_exists, true, 0, {}},
    {"in", test_operation, OP_IN, 1, {"seq"}},
    {"==", test_operation, OP_EQUAL, 1, {"other"}},
    {"eq", test_operation, OP_EQUAL, 1, {"other"}},
    {"equalto", test_operation, OP_EQUAL, 1, {"other"}},
    {"!=", test_operation, OP_NOT_EQUAL, 1, {"other"}},
    {"ne", test_operation, OP_NOT_EQUAL, 1, {"other"}},
    {"<", test_operation, OP_LESS, 1, {"other"}},
    {"lt", test_operation, OP_LESS, 1, {"other"}},
    {"lessthan", test_operation, OP_LESS, 1, {"other"}},
    {"<=", test_operation, OP_LESS_EQUAL, 1, {"other"}},
    {"le", test_operation, OP_LESS_EQUAL, 1, {"other"}},
    {">", test_operation, OP_GREATER, 1, {"other"}},
    {"gt", test_operation, OP_GREATER, 1, {"other"}},
    {"greaterthan", test_operation, OP_GREATER, 1, {"other"}},
    {">=", test_operation, OP_GREATER_EQUAL, 1, {"other"}},
    {"ge", test_operation, OP_GREATER_EQUAL, 1, {"other"}},
    {},
};
