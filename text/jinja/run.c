/* The arena, the budgets and the failure handling of a run. */
#include "text/jinja/run.h"

#include "base/memory.h"
#include "text/jinja/provenance.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SEPARATE_ALLOCATIONS
#endif
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(SEPARATE_ALLOCATIONS)
enum { BLOCK_BYTES = 0 }; /* a block for each allocation lets the sanitizer see overruns */
#else
enum { BLOCK_BYTES = 32 << 10 };
#endif

enum { ALIGN_BYTES = 8, MIN_CONCAT_BUFFER_BYTES = 256 };

struct arena_block {
    struct arena_block *next;
    char bytes[];
};

bool jinja_try(struct jinja *run, void (*body)(struct jinja *, void *), void *context, struct error *error)
{
    run->error = error;
    if (setjmp(run->failure_jump))
        return false;
    body(run, context);
    return true;
}

void jinja_deinit(struct jinja *run)
{
    while (run->blocks) {
        struct arena_block *block = run->blocks;
        run->blocks = block->next;
        free(block);
    }
}

void jinja_fail(struct jinja *run, const char *format, ...)
{
    char message[2 * sizeof run->error->message];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);
    error_set(run->error, "%s", message);
    if (run->line > 0)
        error_wrap(run->error, "chat template, line %u", run->line);
    longjmp(run->failure_jump, 1);
}

void jinja_fail_field(struct jinja *run, const char *field, const char *format, ...)
{
    char message[2 * ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, format);
    (void)vsnprintf(message, sizeof message, format, args);
    va_end(args);
    error_set_field(run->error, field, "%s", message);
    longjmp(run->failure_jump, 1);
}

void jinja_propagate_error(struct jinja *run, const struct error *error)
{
    *run->error = *error;
    longjmp(run->failure_jump, 1);
}

void jinja_charge_steps(struct jinja *run, uint64_t steps)
{
    if (steps > JINJA_MAX_STEPS - run->steps)
        jinja_fail(run, "rendering the chat template takes more than the limit of %d steps", JINJA_MAX_STEPS);
    run->steps += steps;
}

void jinja_charge_bytes(struct jinja *run, size_t size)
{
    jinja_charge_steps(run, size / JINJA_BYTES_PER_STEP);
}

void jinja_enter_recursion(struct jinja *run)
{
    jinja_charge_steps(run, 1);
    if (++run->depth > JINJA_MAX_DEPTH)
        jinja_fail(run, "nesting or recursion is deeper than the limit of %d", JINJA_MAX_DEPTH);
}

void jinja_leave_recursion(struct jinja *run)
{
    run->depth--;
}

static char *add_block(struct jinja *run, size_t size)
{
    struct arena_block *block = memory_alloc(1, sizeof *block + size);
    block->next = run->blocks;
    run->blocks = block;
    return block->bytes;
}

void *jinja_alloc(struct jinja *run, size_t count, size_t item_bytes)
{
    size_t size;
    if (__builtin_mul_overflow(count, item_bytes, &size) || size >= JINJA_MAX_MEMORY_BYTES - run->used_bytes)
        jinja_fail(run, "rendering the chat template takes more than the limit of %d MiB of memory",
                   JINJA_MAX_MEMORY_BYTES >> 20);
    size_t padded = (size / ALIGN_BYTES + 1) * ALIGN_BYTES;
    run->used_bytes += padded;
    if (padded > BLOCK_BYTES / 8)
        return add_block(run, size);
    if (padded > run->free_bytes) {
        run->next_free = add_block(run, BLOCK_BYTES);
        run->free_bytes = BLOCK_BYTES;
    }
    char *bytes = run->next_free;
    run->next_free += padded;
    run->free_bytes -= padded;
    return bytes;
}

static void copy_bytes(struct jinja *run, char *to, struct str from)
{
    if (from.size > 0)
        memcpy(to, from.data, from.size);
    provenance_copy(run, to, from);
}

void *jinja_grow_array(struct jinja *run, void *items, size_t count, size_t *capacity, size_t item_bytes)
{
    if (count < *capacity)
        return items;
    *capacity = count < 2 ? 4 : 2 * count;
    char *grown = jinja_alloc(run, *capacity, item_bytes);
    if (count > 0)
        memcpy(grown, items, count * item_bytes);
    return grown;
}

const void *jinja_concat(struct jinja *run, struct str left, struct str right)
{
    if (left.size == 0 || right.size == 0)
        return left.size > 0 ? left.data : right.data;

    /* Bytes past a buffer's `end` belong to no value yet, so writing there modifies no existing value. */
    struct concat_buffer *buffer = &run->concat_buffers[0];
    bool is_append = false;
    for (struct concat_buffer *other = run->concat_buffers;
         other < run->concat_buffers + JINJA_CONCAT_BUFFER_COUNT && !is_append; other++) {
        is_append = other->end == left.data + left.size;
        if (is_append || other->spare_bytes < buffer->spare_bytes)
            buffer = other;
    }
    if (is_append && buffer->spare_bytes >= right.size) {
        copy_bytes(run, buffer->end, right);
        *buffer = (struct concat_buffer){buffer->end + right.size, buffer->spare_bytes - right.size};
        return left.data;
    }

    size_t size = left.size + right.size;
    size_t spare_bytes = size < MIN_CONCAT_BUFFER_BYTES ? 0 : is_append ? size / 2 : size / 8;
    char *joined = jinja_alloc(run, size + spare_bytes, 1);
    copy_bytes(run, joined, left);
    copy_bytes(run, joined + left.size, right);
    if (spare_bytes > 0)
        *buffer = (struct concat_buffer){joined + size, spare_bytes};
    return joined;
}

/* Reserves one extra byte for vsnprintf's terminator. */
static void text_reserve(struct jinja *run, struct text *text, size_t extra_bytes)
{
    if (extra_bytes > JINJA_MAX_TEXT_BYTES - text->size)
        jinja_fail(run, "the chat template's output is longer than the limit of %d MiB",
                   JINJA_MAX_TEXT_BYTES >> 20);
    size_t needed = text->size + extra_bytes + 1;
    if (needed <= text->capacity)
        return;
    size_t capacity = needed + 32 > 2 * text->capacity ? needed + 32 : 2 * text->capacity;
    char *data = jinja_alloc(run, capacity, 1);
    copy_bytes(run, data, text_to_str(text));
    *text = (struct text){data, text->size, capacity};
}

void text_append(struct jinja *run, struct text *text, struct str s)
{
    if (s.size == 0)
        return;
    text_reserve(run, text, s.size);
    copy_bytes(run, text->data + text->size, s);
    text->size += s.size;
}

void text_repeat(struct jinja *run, struct text *text, struct str s, int64_t count)
{
    if (count <= 0 || s.size == 0)
        return;
    size_t size;
    text_reserve(run, text, __builtin_mul_overflow(s.size, count, &size) ? SIZE_MAX : size);
    jinja_charge_steps(run, (uint64_t)count / 4);
    for (int64_t i = 0; i < count; i++)
        text_append(run, text, s);
}

void text_printf(struct jinja *run, struct text *text, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    size_t size = (size_t)vsnprintf(nullptr, 0, format, args);
    va_end(args);
    jinja_charge_steps(run, 8 + size);
    text_reserve(run, text, size);
    va_start(args, format);
    (void)vsnprintf(text->data + text->size, size + 1, format, args);
    va_end(args);
    text->size += size;
}

struct str text_to_str(const struct text *text)
{
    return (struct str){text->data ? text->data : "", text->size};
}
