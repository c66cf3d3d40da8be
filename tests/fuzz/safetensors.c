/* The input is tried as a whole file, and as the JSON header of one. Tensors must be disjoint and inside the
 * file. */
#include "engine/model/safetensors.h"
#include "tests/fuzz/fuzz.h"

enum { DATA_BYTES = 64 };

static void check_entry(const struct safetensors_entry *entry, size_t head_bytes, uint64_t file_bytes)
{
    assert(entry->rank <= SAFETENSORS_MAX_RANK);
    assert(entry->offset_bytes >= head_bytes && entry->offset_bytes <= file_bytes);
    assert(entry->size_bytes <= file_bytes - entry->offset_bytes);
    double shape_bytes = safetensors_get_element_bytes(entry->dtype);
    for (uint32_t i = 0; i < entry->rank; i++)
        shape_bytes *= (double)entry->shape[i];
    assert(!safetensors_get_element_bytes(entry->dtype) || shape_bytes == (double)entry->size_bytes);
}

static void try_file(struct str head, uint64_t file_bytes)
{
    struct error error = {};
    struct safetensors file;
    size_t head_bytes;
    struct str start = {head.data, head.size < SAFETENSORS_PROBE_BYTES ? head.size : SAFETENSORS_PROBE_BYTES};
    if (!safetensors_measure_header(start, file_bytes, &head_bytes, &error) ||
        !safetensors_parse(&file, head, file_bytes, &error)) {
        check_message(&error);
        return;
    }
    for (const struct safetensors_entry *a = file.entries; a < file.entries + file.count; a++) {
        check_entry(a, head_bytes, file_bytes);
        for (const struct safetensors_entry *b = file.entries; b < a; b++)
            assert(!a->size_bytes || !b->size_bytes || a->offset_bytes + a->size_bytes <= b->offset_bytes ||
                   b->offset_bytes + b->size_bytes <= a->offset_bytes);
    }
    safetensors_deinit(&file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text = {(const char *)data, size};
    try_file(text, size);

    struct buf file = {};
    for (int i = 0; i < 8; i++)
        buf_push(&file, (char)((uint64_t)size >> 8 * i));
    buf_append(&file, text);
    for (int i = 0; i < DATA_BYTES; i++)
        buf_push(&file, 0);
    try_file(buf_str(&file), file.size);
    buf_deinit(&file);
    return 0;
}
