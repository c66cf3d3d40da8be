/* Integers are LEB128, and everything of variable size is preceded by its size. */
#include "text/grammar/key.h"

void key_append_integer(struct buf *key, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        buf_push(key, (char)(value | 0x80));
    buf_push(key, (char)value);
}

void key_append_text(struct buf *key, struct str text)
{
    key_append_integer(key, text.size);
    buf_append(key, text);
}

void key_append_json(struct buf *key, const struct json *value)
{
    key_append_integer(key, value ? 1 + value->type : 0);
    switch (value ? value->type : JSON_NULL) {
    case JSON_NULL:
        break;
    case JSON_BOOL:
        key_append_integer(key, value->boolean);
        break;
    case JSON_INT:
        key_append_integer(key, value->integer);
        break;
    case JSON_FLOAT:
        buf_append(key, (struct str){(const char *)&value->number, sizeof value->number});
        key_append_text(key, value->digits);
        break;
    case JSON_STRING:
        key_append_text(key, value->string);
        break;
    case JSON_ARRAY:
        key_append_integer(key, value->count);
        for (uint32_t i = 0; i < value->count; i++)
            key_append_json(key, &value->items[i]);
        break;
    case JSON_OBJECT:
        key_append_integer(key, value->count);
        for (uint32_t i = 0; i < value->count; i++) {
            key_append_text(key, value->members[i].key);
            key_append_json(key, &value->members[i].value);
        }
        break;
    }
}
