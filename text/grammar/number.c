/* One small automaton for the syntax and one for each limit, intersected. The limits' automata may assume
 * valid syntax. */
#include "text/grammar/number.h"

#include "text/grammar/intern.h"
#include "text/grammar/regex.h"
#include "text/grammar/scientific.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_MAX_DIGITS = 20, /* on each side of the point, unless a limit has more */
    EXACT_DIGITS = 15,       /* a double holds every integer of this many; no fraction follows a longer one */
    MAX_MODULUS = 20000      /* a multiple's digits, as an integer */
};

void number_write_decimal(struct buf *out, const struct json *number)
{
    if (number->type == JSON_INT || number->digits.size) {
        json_write(out, number);
        return;
    }
    if (number->number == floor(number->number)) {
        buf_printf(out, "%.0f", number->number == 0 ? 0 : number->number);
        return;
    }
    struct buf shortest = {};
    json_write_float(&shortest, number->number);
    const char *exponent = strchr(shortest.data, 'e');
    if (!exponent) {
        buf_append(out, buf_str(&shortest));
    } else {
        buf_append(out, number->number < 0 ? STR("-0.") : STR("0."));
        for (long zeros = -strtol(exponent + 1, nullptr, 10) - 1; zeros > 0; zeros--)
            buf_push(out, '0');
        for (const char *at = shortest.data; at < exponent; at++)
            if (*at >= '0')
                buf_push(out, *at);
    }
    buf_deinit(&shortest);
}

struct decimal {
    bool negative;
    struct str integer_part, fraction;
};

/* The result points into `text`. */
static struct decimal to_decimal(struct buf *text, const struct json *number)
{
    buf_truncate(text, 0);
    number_write_decimal(text, number);
    struct decimal decimal = {.negative = text->data[0] == '-'};
    decimal.fraction = str_slice(buf_str(text), decimal.negative, text->size);
    decimal.integer_part = str_split(&decimal.fraction, '.');
    return decimal;
}

/* The state after a prefix of a number literal. */
struct scan_state {
    int32_t negative, in_fraction;
    uint32_t digits;    /* on this side of the point; saturates past the limit's */
    int32_t order;      /* of the digits so far against the limit's: -1, 0 or 1 */
    uint32_t remainder; /* on division by the modulus */
};

struct limit_check {
    enum number_rule rule;
    struct decimal limit;
    uint32_t modulus;
    bool is_integer; /* the literal has no point */
};

static int32_t get_sign(int64_t difference)
{
    return (difference > 0) - (difference < 0);
}

static void enter_fraction(const struct limit_check *check, struct scan_state *scan)
{
    if (!check->modulus && scan->digits != check->limit.integer_part.size)
        scan->order = get_sign((int64_t)scan->digits - (int64_t)check->limit.integer_part.size);
    scan->in_fraction = true;
    scan->digits = 0;
}

/* False if no literal with this prefix can satisfy the check. */
static bool read_character(const struct limit_check *check, struct scan_state *scan, char character)
{
    struct str digits = scan->in_fraction ? check->limit.fraction : check->limit.integer_part;
    if (character == '-') {
        if (scan->digits || scan->in_fraction)
            return false;
        scan->negative = !check->modulus;
    } else if (character == '.') {
        if (scan->in_fraction || check->is_integer)
            return false;
        enter_fraction(check, scan);
    } else if (check->modulus) {
        if (scan->in_fraction && scan->digits == digits.size)
            return character == '0';
        scan->remainder = (10 * scan->remainder + character - '0') % check->modulus;
        scan->digits += scan->in_fraction;
    } else {
        if (!scan->order)
            scan->order =
                get_sign(character - (scan->digits < digits.size ? digits.data[scan->digits] : '0'));
        scan->digits += scan->digits <= digits.size;
    }
    return true;
}

static bool is_satisfied(const struct limit_check *check, struct scan_state scan)
{
    if (!scan.in_fraction)
        enter_fraction(check, &scan);
    while (scan.digits < check->limit.fraction.size)
        read_character(check, &scan, '0');
    if (check->modulus)
        return scan.remainder == 0;
    int32_t order = scan.negative != check->limit.negative ? 1 : scan.order;
    if (scan.negative != (check->rule == NUMBER_MAXIMUM || check->rule == NUMBER_EXCLUSIVE_MAXIMUM))
        order = -order;
    return order > 0 || (order == 0 && (check->rule == NUMBER_MINIMUM || check->rule == NUMBER_MAXIMUM));
}

static const struct dfa *build_check_dfa(struct workspace *workspace, const struct limit_check *check)
{
    struct dfa_builder builder = {.workspace = workspace};
    struct intern_table scans = {};
    intern_add(&scans, &(struct scan_state){}, sizeof(struct scan_state));
    for (uint32_t id = 0; id < scans.count; id++) {
        struct scan_state scan;
        memcpy(&scan, intern_get_text(&scans, id).data, sizeof scan);
        workspace_charge(workspace, 32 + check->limit.fraction.size);
        if (!dfa_add_state(&builder, is_satisfied(check, scan)))
            break;
        for (const char *character = "-.0123456789"; *character; character++) {
            struct scan_state next = scan;
            if (read_character(check, &next, *character))
                dfa_add_edge(&builder, *character, *character, intern_add(&scans, &next, sizeof next));
        }
    }
    intern_deinit(&scans);
    return dfa_finish(&builder);
}

static const struct dfa *build_limit_dfa(struct workspace *workspace, struct number_limit limit, bool integer,
                                         struct buf *text)
{
    /* A number just past an exclusive bound could round to it, so start at the next double. */
    struct json neighbour = {.type = JSON_FLOAT};
    if ((limit.rule == NUMBER_EXCLUSIVE_MINIMUM || limit.rule == NUMBER_EXCLUSIVE_MAXIMUM) &&
        limit.value->number != 0 && fabs(limit.value->number) < 0x1p53) {
        bool above = limit.rule == NUMBER_EXCLUSIVE_MINIMUM;
        neighbour.number = nextafter(limit.value->number, above ? INFINITY : -INFINITY);
        limit = (struct number_limit){above ? NUMBER_MINIMUM : NUMBER_MAXIMUM, &neighbour};
    }
    struct limit_check check = {
        .rule = limit.rule, .limit = to_decimal(text, limit.value), .is_integer = integer};
    for (size_t i = 0; limit.rule == NUMBER_MULTIPLE_OF && i < text->size && check.modulus <= MAX_MODULUS;
         i++)
        if (text->data[i] != '.')
            check.modulus = 10 * check.modulus + text->data[i] - '0';
    if (check.modulus > MAX_MODULUS)
        workspace_fail(workspace, "%.*s cannot be enforced; without its decimal point it must be at most %d",
                       STR_ARG(buf_str(text)), MAX_MODULUS);
    return build_check_dfa(workspace, &check);
}

static const struct dfa *build_syntax_dfa(struct workspace *workspace, bool integer,
                                          const struct number_limit *limits, size_t count, struct buf *text)
{
    size_t integer_digits = DEFAULT_MAX_DIGITS, fraction_digits = DEFAULT_MAX_DIGITS;
    for (size_t i = 0; i < count; i++) {
        struct decimal limit = to_decimal(text, limits[i].value);
        integer_digits =
            limit.integer_part.size >= integer_digits ? limit.integer_part.size + 1 : integer_digits;
        fraction_digits = limit.fraction.size >= fraction_digits ? limit.fraction.size + 1 : fraction_digits;
    }
    buf_truncate(text, 0);
    /* A model that starts a negative number where none is allowed should not be forced into "-0". */
    buf_printf(text, "^(?!-[0.]*$)-?(?:0|[1-9]\\d{0,%zu})", integer_digits - 1);
    if (integer)
        buf_push(text, '$');
    else if (count)
        buf_printf(text, "$|^(?!-[0.]*$)-?(?:0|[1-9]\\d{0,%d})\\.\\d{1,%zu}$", EXACT_DIGITS - 1,
                   fraction_digits);
    else
        buf_printf(text, "(?:\\.\\d{1,%zu})?(?:[eE][+-]?(?:1?\\d?\\d|2[0-7]\\d))?$|^-0(?:\\.0)?$",
                   fraction_digits);
    return regex_compile(workspace, buf_str(text), REGEX_SEARCH);
}

const struct dfa *number_build_dfa(struct workspace *workspace, bool integer,
                                   const struct number_limit *limits, size_t count)
{
    struct buf text = {};
    const struct dfa *language = build_syntax_dfa(workspace, integer, limits, count, &text);
    bool adds_exponents = count && !integer; /* an unbounded number's syntax has them already */
    for (size_t i = 0; i < count && !workspace->failed; i++) {
        adds_exponents &= limits[i].rule != NUMBER_MULTIPLE_OF;
        language = dfa_combine(workspace, language, build_limit_dfa(workspace, limits[i], integer, &text),
                               DFA_INTERSECTION);
    }
    buf_deinit(&text);
    if (adds_exponents)
        language = dfa_combine(workspace, language, scientific_build_dfa(workspace, language, limits, count),
                               DFA_UNION);
    return language;
}
