/* The shadow memory is an open-addressed hash table from a granule (64 aligned bytes) to its 64 bits.
 * Granules with no trusted byte, such as those inside a long message, take no space. */
#include "text/jinja/provenance.h"

enum { GRANULE_BYTES = 64, MIN_CAPACITY = 256 };

struct shadow_entry {
    uintptr_t granule; /* address / GRANULE_BYTES */
    uint64_t bits;     /* 0: the entry is unused */
};

static struct shadow_entry *find_entry(const struct shadow_table *table, uintptr_t granule)
{
    size_t index = granule * UINT64_C(0x9E3779B97F4A7C15) >> 32;
    while (table->entries[index &= table->capacity - 1].bits && table->entries[index].granule != granule)
        index++;
    return &table->entries[index];
}

static void grow_table(struct jinja *run)
{
    struct shadow_table old = run->shadow;
    size_t capacity = old.capacity ? 2 * old.capacity : MIN_CAPACITY;
    run->shadow = (struct shadow_table){jinja_alloc(run, capacity, sizeof *old.entries), old.count, capacity};
    for (size_t i = 0; i < old.capacity; i++)
        if (old.entries[i].bits)
            *find_entry(&run->shadow, old.entries[i].granule) = old.entries[i];
}

static void set_granule_bits(struct jinja *run, uintptr_t granule, uint64_t bits)
{
    if (!bits)
        return;
    if (2 * run->shadow.count >= run->shadow.capacity)
        grow_table(run);
    struct shadow_entry *entry = find_entry(&run->shadow, granule);
    run->shadow.count += !entry->bits;
    *entry = (struct shadow_entry){granule, entry->bits | bits};
}

/* Bit 0 of `bits` is that of `address`, which need not be aligned. */
static void set_bits(struct jinja *run, uintptr_t address, uint64_t bits)
{
    unsigned shift = address % GRANULE_BYTES;
    set_granule_bits(run, address / GRANULE_BYTES, bits << shift);
    if (shift)
        set_granule_bits(run, address / GRANULE_BYTES + 1, bits >> (GRANULE_BYTES - shift));
}

/* A bit for each of the first `size` bytes, up to 64. */
static uint64_t make_low_bits(size_t size)
{
    return size < GRANULE_BYTES ? (UINT64_C(1) << size) - 1 : UINT64_MAX;
}

/* The bits of up to 64 of the `size` bytes at `address`. */
static uint64_t get_bits(const struct shadow_table *table, uintptr_t address, size_t size)
{
    if (table->count == 0)
        return 0;
    unsigned shift = address % GRANULE_BYTES;
    uint64_t bits = find_entry(table, address / GRANULE_BYTES)->bits >> shift;
    if (shift && shift + size > GRANULE_BYTES)
        bits |= find_entry(table, address / GRANULE_BYTES + 1)->bits << (GRANULE_BYTES - shift);
    return bits & make_low_bits(size);
}

struct str provenance_mark_trusted(struct jinja *run, struct str s)
{
    if (!run->tracks_provenance)
        return s;
    for (size_t offset = 0; offset < s.size; offset += GRANULE_BYTES)
        set_bits(run, (uintptr_t)s.data + offset, make_low_bits(s.size - offset));
    jinja_charge_steps(run, s.size / GRANULE_BYTES);
    return s;
}

void provenance_copy(struct jinja *run, const char *destination, struct str source)
{
    for (size_t offset = 0; run->shadow.count > 0 && offset < source.size; offset += GRANULE_BYTES) {
        uint64_t bits = get_bits(&run->shadow, (uintptr_t)source.data + offset, source.size - offset);
        if (bits)
            set_bits(run, (uintptr_t)destination + offset, bits);
    }
}

bool provenance_is_trusted(const struct jinja *run, const char *address)
{
    return get_bits(&run->shadow, (uintptr_t)address, 1);
}

void provenance_write_mask(const struct jinja *run, struct str s, struct buf *mask)
{
    buf_reserve(mask, s.size / 8 + sizeof(uint64_t));
    for (size_t offset = 0; offset < s.size; offset += GRANULE_BYTES) {
        uint64_t bits = get_bits(&run->shadow, (uintptr_t)s.data + offset, s.size - offset);
        char bytes[sizeof bits];
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (char)(bits >> 8 * i);
        buf_append(mask, (struct str){bytes, sizeof bytes});
    }
}
