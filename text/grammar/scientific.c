/* One automaton, built from the states that a scan of the literal reaches. A literal is compared with a bound
 * by sign, then by exponent, then by the mantissa's digits. A bound is taken as its shortest decimal, so a
 * literal within it is also within it as a double. */
#include "text/grammar/scientific.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_MANTISSA_DIGITS = 17, /* identify any double */
    MAX_EXPONENT = 99,
    /* Beyond this a double does not hold every integer, so rounding could cross an integer bound. */
    MAX_EXACT_EXPONENT = 14,
};

enum { LOWER, UPPER, BOUND_COUNT };

struct bound {
    double value;    /* infinite if there is none */
    char digits[32]; /* significant */
    size_t digit_count;
    int32_t exponent;
};

struct bounds {
    struct bound items[BOUND_COUNT];
    int32_t max_exponent;
};

enum phase { IN_MANTISSA, AFTER_LETTER, AFTER_SIGN, AFTER_EXPONENT_DIGIT, AT_END };

struct scan {
    uint32_t phase, decimal_state, is_negative, has_point, digit_count;
    int32_t orders[BOUND_COUNT]; /* of the mantissa so far against each bound's: -1, 0 or 1 */
    int32_t exponent_sign, exponent_digit;
};

static void set_bound_digits(struct bound *bound)
{
    struct buf text = {};
    json_write_float(&text, fabs(bound->value));
    struct str exponent = buf_str(&text), mantissa = str_split(&exponent, 'e');
    bound->exponent = (exponent.size ? (int32_t)strtol(exponent.data, nullptr, 10) : 0) - 1;
    bool is_fraction = false;
    for (size_t i = 0; i < mantissa.size; i++) {
        if (mantissa.data[i] == '.') {
            is_fraction = true;
        } else if (mantissa.data[i] == '0' && !bound->digit_count) {
            bound->exponent -= is_fraction;
        } else {
            bound->digits[bound->digit_count++] = mantissa.data[i];
            bound->exponent += !is_fraction;
        }
    }
    while (bound->digit_count && bound->digits[bound->digit_count - 1] == '0')
        bound->digit_count--;
    buf_deinit(&text);
}

/* Reduces the limits to the tightest inclusive bound on each side. No literal here is zero, so an exclusive
 * bound of zero stays as it is. */
static struct bounds find_bounds(const struct number_limit *limits, size_t count)
{
    struct bounds bounds = {.items = {{.value = -INFINITY}, {.value = INFINITY}},
                            .max_exponent = MAX_EXPONENT};
    for (const struct number_limit *limit = limits; limit < limits + count; limit++) {
        bool is_lower = limit->rule == NUMBER_MINIMUM || limit->rule == NUMBER_EXCLUSIVE_MINIMUM;
        double value = limit->value->number, *bound = &bounds.items[is_lower ? LOWER : UPPER].value;
        if (fabs(value) >= 1e15)
            bounds.max_exponent = MAX_EXACT_EXPONENT;
        if (value != 0 && limit->rule != NUMBER_MINIMUM && limit->rule != NUMBER_MAXIMUM)
            value = nextafter(value, is_lower ? INFINITY : -INFINITY);
        *bound = is_lower ? fmax(*bound, value) : fmin(*bound, value);
    }
    for (size_t side = 0; side < BOUND_COUNT; side++)
        if (isfinite(bounds.items[side].value))
            set_bound_digits(&bounds.items[side]);
    return bounds;
}

/* Otherwise the signs alone decide the comparison. */
static bool is_compared_by_digits(const struct bound *bound, const struct scan *scan)
{
    return bound->digit_count && (bound->value < 0) == scan->is_negative;
}

static bool is_within_bounds(const struct bounds *bounds, const struct scan *scan, int32_t magnitude)
{
    int32_t exponent = scan->exponent_sign * magnitude, sign = scan->is_negative ? -1 : 1;
    for (size_t side = 0; side < BOUND_COUNT; side++) {
        const struct bound *bound = &bounds->items[side];
        int32_t order = isinf(bound->value) ? (bound->value < 0 ? 1 : -1) : sign;
        if (is_compared_by_digits(bound, scan))
            order = sign * (exponent == bound->exponent ? scan->orders[side] : exponent - bound->exponent);
        if (side == LOWER ? order < 0 : order > 0)
            return false;
    }
    return exponent <= bounds->max_exponent;
}

static bool read_mantissa_character(const struct bounds *bounds, struct scan *scan, char character)
{
    if (character == '-') { /* the decimal automaton allows it only at the start */
        scan->is_negative = true;
        return true;
    }
    if (character == '.') {
        scan->has_point = true;
        return true;
    }
    if (scan->digit_count ? !scan->has_point || scan->digit_count == MAX_MANTISSA_DIGITS : character == '0')
        return false;
    for (size_t side = 0; side < BOUND_COUNT; side++) {
        const struct bound *bound = &bounds->items[side];
        int digit = scan->digit_count < bound->digit_count ? bound->digits[scan->digit_count] : '0';
        if (!scan->orders[side] && is_compared_by_digits(bound, scan))
            scan->orders[side] = (character > digit) - (character < digit);
    }
    scan->digit_count++;
    return true;
}

static bool end_mantissa(const struct bounds *bounds, struct scan *scan)
{
    if (scan->digit_count <= scan->has_point)
        return false;
    struct scan next = {.phase = AFTER_LETTER, .is_negative = scan->is_negative, .exponent_sign = 1};
    for (size_t side = 0; side < BOUND_COUNT; side++) {
        const struct bound *bound = &bounds->items[side];
        bool is_shorter = is_compared_by_digits(bound, scan) && scan->digit_count < bound->digit_count;
        next.orders[side] = scan->orders[side] ? scan->orders[side] : -is_shorter;
    }
    *scan = next;
    return true;
}

/* False if `character` cannot follow. */
static bool read_character(const struct bounds *bounds, const struct dfa *decimals, struct scan *scan,
                           char character)
{
    if (scan->phase == IN_MANTISSA) {
        if (character == 'e' || character == 'E')
            return end_mantissa(bounds, scan);
        scan->decimal_state = dfa_get_next_state(decimals, scan->decimal_state, character);
        return scan->decimal_state != DFA_NONE && read_mantissa_character(bounds, scan, character);
    }
    if (scan->phase == AFTER_LETTER && (character == '+' || character == '-')) {
        scan->phase = AFTER_SIGN;
        scan->exponent_sign = character == '-' ? -1 : 1;
        return true;
    }
    if (scan->phase == AT_END || character < '0' || character > '9')
        return false;
    if (scan->phase != AFTER_EXPONENT_DIGIT) {
        scan->phase = AFTER_EXPONENT_DIGIT;
        scan->exponent_digit = character - '0';
        return true;
    }
    bool is_valid = is_within_bounds(bounds, scan, 10 * scan->exponent_digit + character - '0');
    *scan = (struct scan){.phase = AT_END};
    return is_valid;
}

const struct dfa *scientific_build_dfa(struct workspace *workspace, const struct dfa *decimals,
                                       const struct number_limit *limits, size_t count)
{
    struct bounds bounds = find_bounds(limits, count);
    struct dfa_builder builder = {.workspace = workspace};
    struct intern_table scans = {};
    if (decimals->state_count)
        intern_add(&scans, &(struct scan){}, sizeof(struct scan));
    for (uint32_t id = 0; id < scans.count && workspace_charge(workspace, 32); id++) {
        struct scan scan;
        memcpy(&scan, intern_get_text(&scans, id).data, sizeof scan);
        dfa_add_state(&builder,
                      scan.phase == AT_END || (scan.phase == AFTER_EXPONENT_DIGIT &&
                                               is_within_bounds(&bounds, &scan, scan.exponent_digit)));
        for (const char *character = "+-.0123456789Ee"; *character; character++) {
            struct scan next = scan;
            if (read_character(&bounds, decimals, &next, *character))
                dfa_add_edge(&builder, *character, *character, intern_add(&scans, &next, sizeof next));
        }
    }
    intern_deinit(&scans);
    return dfa_finish(&builder);
}
