#include "server/api/deferred_events.h"

#include <stdlib.h>

#include "base/memory.h"
#include "server/api/wire.h"

void deferred_events_deinit(struct deferred_events *events)
{
    buf_deinit(&events->text);
    free(events->arrays);
}

void deferred_events_add_array(struct deferred_events *events, struct token_range tokens)
{
    buf_push(&events->text, '[');
    MEMORY_RESERVE(events->arrays, events->array_capacity, events->array_count + 1);
    events->arrays[events->array_count++] =
        (struct deferred_array){.offset = events->text.size, .tokens = tokens};
    buf_push(&events->text, ']');
}

static void write_text_until(struct deferred_events *events, size_t offset, struct buf *out)
{
    buf_append(out, str_slice(buf_str(&events->text), events->written_bytes, offset));
    events->written_bytes = offset;
}

static void clear_events(struct deferred_events *events)
{
    buf_truncate(&events->text, 0);
    events->written_bytes = events->array_count = events->next_array_index = 0;
}

bool deferred_events_write_slice(struct deferred_events *events, const struct choice *choice, struct buf *out)
{
    if (!events->text.size)
        return false;
    if (events->next_array_index == events->array_count) {
        write_text_until(events, events->text.size, out);
        clear_events(events);
        return true;
    }
    struct deferred_array *array = &events->arrays[events->next_array_index];
    write_text_until(events, array->offset, out);
    struct token_range slice = wire_take_tokens(&array->tokens.begin, array->tokens.end);
    for (uint32_t i = slice.begin; i < slice.end; i++) {
        if (array->has_items)
            buf_push(out, ',');
        array->has_items = true;
        wire_write_token_score(out, choice, i);
    }
    events->next_array_index += slice.end == array->tokens.end;
    return true;
}

void deferred_events_finish_event(struct deferred_events *events, struct buf *out)
{
    struct str rest = str_slice(buf_str(&events->text), events->written_bytes, events->text.size);
    ptrdiff_t event_size = str_find(rest, STR("\n\n"));
    if (event_size >= 0)
        buf_append(out, str_slice(rest, 0, (size_t)event_size + 2));
    clear_events(events);
}
