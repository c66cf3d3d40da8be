/* A run is the context of one parse or render: an arena, and budgets for steps, memory and recursion depth.
 *
 * Everything a run allocates is freed together, and a failure calls longjmp to return from jinja_try. So code
 * under jinja_try owns nothing and needs no error paths. One thread uses a run. */
#ifndef TOKAMAK_TEXT_JINJA_RUN_H
#define TOKAMAK_TEXT_JINJA_RUN_H

#include "base/error.h"
#include "base/utf8.h"

#include <setjmp.h>
#include <stdint.h>
#include <time.h>

enum {
    JINJA_MAX_STEPS = 20 * 1000 * 1000,
    JINJA_MAX_MEMORY_BYTES = 96 << 20,
    JINJA_MAX_TEXT_BYTES = 16 << 20,
    JINJA_MAX_DEPTH = 800,
    JINJA_BYTES_PER_STEP = 16, /* what scanning or copying costs */
    JINJA_CONCAT_BUFFER_COUNT = 8,
};

/* All zeros is a fresh run. */
struct jinja {
    time_t now;
    bool tracks_provenance; /* see provenance.h; if false, no byte is trusted */
    uint32_t line;          /* of the template, for messages; 0 outside it */
    struct text *out;       /* where statements write */

    struct error *error;
    jmp_buf failure_jump;
    uint64_t steps;
    uint32_t depth;
    struct arena_block *blocks;
    char *next_free;
    size_t free_bytes, used_bytes;
    struct concat_buffer {
        char *end;
        size_t spare_bytes;
    } concat_buffers[JINJA_CONCAT_BUFFER_COUNT]; /* spare capacity after recent results of jinja_concat */
    struct shadow_table {
        struct shadow_entry *entries;
        size_t count, capacity;
    } shadow; /* of provenance.c */
};

/* Calls `body`. False, with `error` set, if it failed. Does not nest. */
[[nodiscard]] bool jinja_try(struct jinja *run, void (*body)(struct jinja *, void *), void *context,
                             struct error *error);
void jinja_deinit(struct jinja *run);

[[noreturn]] void jinja_fail(struct jinja *run, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* Like jinja_fail, for an invalid field of the request: see error_set_field. */
[[noreturn]] void jinja_fail_field(struct jinja *run, const char *field, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Like jinja_fail, with the message and the field of `error`. */
[[noreturn]] void jinja_propagate_error(struct jinja *run, const struct error *error);
/* For "%.*s" in messages. */
#define EXCERPT(s) STR_ARG(utf8_truncate(s, 80))

/* These fail the run when it exceeds JINJA_MAX_STEPS. */
void jinja_charge_steps(struct jinja *run, uint64_t steps);
void jinja_charge_bytes(struct jinja *run, size_t size);
/* Around each level of any recursion. */
void jinja_enter_recursion(struct jinja *run);
void jinja_leave_recursion(struct jinja *run);

/* Zeroed. */
void *jinja_alloc(struct jinja *run, size_t count, size_t item_bytes) __attribute__((returns_nonnull));
/* `items`, or a copy with more capacity, that has space for one item after the first `count`. */
void *jinja_grow_array(struct jinja *run, void *items, size_t count, size_t *capacity, size_t item_bytes);
/* The bytes of `left`, then of `right`. Appending to the result of an earlier concatenation is usually done
 * in place, so that `ns.text = ns.text + piece` in a loop takes linear time and memory. */
const void *jinja_concat(struct jinja *run, struct str left, struct str right);

/* A growable string in the run's arena. All zeros is empty. */
struct text {
    char *data;
    size_t size, capacity;
};

void text_append(struct jinja *run, struct text *text, struct str s);
void text_repeat(struct jinja *run, struct text *text, struct str s, int64_t count);
void text_printf(struct jinja *run, struct text *text, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
struct str text_to_str(const struct text *text);

#endif
