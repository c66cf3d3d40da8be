/* Turns are stored in a ring buffer. A finished one is indexed under two hashes: its key's and its anchor's.
 * The anchor is its prompt without the last few tokens: chat templates rewrite those, and the output, in the
 * next turn. */
#include "kvcache/conversations.h"

#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/memory.h"
#include "kvcache/reuse_model.h"

enum {
    MAX_TRACKED_TURNS = 16384,
    INDEX_BITS = 16,
    ANCHOR_STRIDE = 16, /* anchors are whole multiples of this many tokens */
    ANCHOR_SLACK = 8,
    INTERVAL_WINDOW = 12, /* intervals */
    FIT_BATCH = 256,      /* turns added to the next model's sample each time a turn finishes */
};

/* Above any real hit density: for pages that a queued or preempted request is about to use. */
static const float PENDING_HIT_DENSITY = 1000;
static const float SUPERSEDED_FACTOR = 0.01F;
/* Hundreds of requests can end in one step, which should pay for only one batch. */
static const double FIT_INTERVAL_SECONDS = 0.01;

enum turn_state : uint8_t {
    TURN_ACTIVE,
    TURN_FINISHED,
    TURN_CONTINUED, /* its next turn is waiting for admission */
    TURN_SUPERSEDED,
};

/* A conversation's inter-arrival times of one kind. They span orders of magnitude, so logarithms are
 * averaged. */
struct interval_stats {
    float mean_log;
    uint8_t count;
};

struct turn {
    uint64_t anchor_hash, key_hash; /* 0: none */
    uint64_t previous_id;
    double finished_at;
    float interval_seconds; /* until its next turn came; negative if none has */
    struct interval_stats after_response, after_tool_call;
    struct reuse_class class;
    enum turn_state state;
};

struct conversations {
    uint64_t seed, next_turn_id;
    struct turn ring[MAX_TRACKED_TURNS];
    /* Each entry is a hash's upper 32 bits and a turn id's lower 32 bits. A collision overwrites the older
     * turn. */
    uint64_t index[1 << INDEX_BITS];
    struct reuse_model model;
    struct reuse_sample sample;
    uint64_t next_sampled_id;
    double next_fit_at;
};

struct conversations *conversations_create(uint64_t seed)
{
    struct conversations *conversations = memory_alloc(1, sizeof *conversations);
    conversations->seed = seed;
    conversations->next_turn_id = conversations->next_sampled_id = 1;
    reuse_fit_model(&conversations->model, &conversations->sample);
    return conversations;
}

void conversations_destroy(struct conversations *conversations)
{
    free(conversations);
}

static bool is_tracked(const struct conversations *conversations, uint64_t turn_id)
{
    return turn_id && conversations->next_turn_id - turn_id <= MAX_TRACKED_TURNS;
}

static struct turn *find_turn(struct conversations *conversations, uint64_t turn_id)
{
    return is_tracked(conversations, turn_id) ? &conversations->ring[turn_id % MAX_TRACKED_TURNS] : nullptr;
}

static void index_put(struct conversations *conversations, uint64_t hash, uint64_t turn_id)
{
    if (hash)
        conversations->index[hash % (1 << INDEX_BITS)] = (hash >> 32 << 32) | (uint32_t)turn_id;
}

static uint64_t index_get(const struct conversations *conversations, uint64_t hash)
{
    uint64_t entry = conversations->index[hash % (1 << INDEX_BITS)];
    if (!entry || entry >> 32 != hash >> 32)
        return 0;
    uint64_t turn_id = conversations->next_turn_id - (uint32_t)(conversations->next_turn_id - entry);
    return is_tracked(conversations, turn_id) ? turn_id : 0;
}

static void classify_turn(struct turn *turn, enum reuse_kind kind, struct interval_stats intervals)
{
    turn->class.kind = kind;
    turn->class.interval_bucket = intervals.count ? reuse_get_interval_bucket(expm1f(intervals.mean_log)) : 0;
}

static void continue_from(struct turn *turn, struct turn *earlier, double now)
{
    float interval = (float)(now - earlier->finished_at);
    if (earlier->interval_seconds < 0)
        earlier->interval_seconds = interval;
    turn->after_response = earlier->after_response;
    turn->after_tool_call = earlier->after_tool_call;
    struct interval_stats *intervals =
        earlier->class.kind == REUSE_TOOL_CALL ? &turn->after_tool_call : &turn->after_response;
    intervals->count += intervals->count < INTERVAL_WINDOW;
    intervals->mean_log += (log1pf(interval) - intervals->mean_log) / (float)intervals->count;
    classify_turn(turn, REUSE_REPEAT_TURN, turn->after_response);
}

uint64_t conversations_add_turn(struct conversations *conversations, const int32_t *prompt, uint32_t count,
                                const struct page_extra_keys *extra_keys, struct str key, double now)
{
    struct turn turn = {.interval_seconds = -1};
    uint64_t hash = page_key_hash_root(extra_keys, conversations->seed);
    if (key.size)
        turn.key_hash = XXH3_64bits_withSeed(key.data, key.size, ~hash);
    for (uint32_t end = ANCHOR_STRIDE; end <= count; end += ANCHOR_STRIDE) {
        hash = page_key_hash_tokens(hash, prompt + end - ANCHOR_STRIDE, ANCHOR_STRIDE);
        uint64_t found = index_get(conversations, hash);
        if (found)
            turn.previous_id = found;
        if (end + ANCHOR_SLACK <= count)
            turn.anchor_hash = hash;
    }
    struct turn *earlier = find_turn(conversations, turn.previous_id);
    if (earlier)
        earlier->state = TURN_CONTINUED;
    else if (turn.key_hash) /* One key may serve several conversations, so it supersedes nothing. */
        earlier = find_turn(conversations, index_get(conversations, turn.key_hash));
    if (earlier)
        continue_from(&turn, earlier, now);
    conversations->ring[conversations->next_turn_id % MAX_TRACKED_TURNS] = turn;
    return conversations->next_turn_id++;
}

static void set_previous_state(struct conversations *conversations, struct turn *turn, enum turn_state state)
{
    struct turn *earlier = find_turn(conversations, turn->previous_id);
    if (earlier && earlier->state == TURN_CONTINUED)
        earlier->state = state;
    turn->previous_id = 0;
}

void conversations_start_turn(struct conversations *conversations, uint64_t turn_id)
{
    struct turn *found = find_turn(conversations, turn_id);
    if (found)
        set_previous_state(conversations, found, TURN_SUPERSEDED);
}

/* Reads the ring a batch at a time, so that no step pays for all of it, and refits after each pass. */
static void update_model(struct conversations *conversations, double now)
{
    if (now < conversations->next_fit_at)
        return;
    conversations->next_fit_at = now + FIT_INTERVAL_SECONDS;
    for (int i = 0; i < FIT_BATCH && conversations->next_sampled_id < conversations->next_turn_id; i++) {
        const struct turn *turn = find_turn(conversations, conversations->next_sampled_id++);
        if (turn && turn->state != TURN_ACTIVE)
            reuse_add_observation(&conversations->sample, &conversations->model, turn->class,
                                  (float)(now - turn->finished_at), turn->interval_seconds);
    }
    if (conversations->next_sampled_id < conversations->next_turn_id)
        return;
    reuse_fit_model(&conversations->model, &conversations->sample);
    conversations->sample = (struct reuse_sample){};
    conversations->next_sampled_id =
        conversations->next_turn_id > MAX_TRACKED_TURNS ? conversations->next_turn_id - MAX_TRACKED_TURNS : 1;
}

void conversations_finish_turn(struct conversations *conversations, uint64_t turn_id, uint32_t tokens,
                               double now)
{
    struct turn *found = find_turn(conversations, turn_id);
    if (!found)
        return;
    set_previous_state(conversations, found, TURN_FINISHED); /* if it was cancelled before it started */
    found->state = TURN_FINISHED;
    found->finished_at = now;
    found->class.length = reuse_get_length_bucket(tokens);
    index_put(conversations, found->anchor_hash, turn_id);
    index_put(conversations, found->key_hash, turn_id);
    update_model(conversations, now);
}

void conversations_expect_tool_result(struct conversations *conversations, uint64_t turn_id)
{
    struct turn *found = find_turn(conversations, turn_id);
    if (found)
        classify_turn(found, REUSE_TOOL_CALL, found->after_tool_call);
}

float conversations_get_hit_density(const struct conversations *conversations, uint64_t turn_id, bool reused,
                                    float idle_seconds)
{
    static const struct turn untracked = {.state = TURN_FINISHED};
    const struct turn *found =
        is_tracked(conversations, turn_id) ? &conversations->ring[turn_id % MAX_TRACKED_TURNS] : &untracked;
    if (found->state == TURN_ACTIVE || found->state == TURN_CONTINUED)
        return PENDING_HIT_DENSITY + idle_seconds;
    /* A prefix that unrelated requests share, such as a document, is scored as a repeating conversation. */
    if (reused && (found->state == TURN_SUPERSEDED || found->class.kind == REUSE_FIRST_TURN))
        return reuse_get_hit_density(&conversations->model, (struct reuse_class){.kind = REUSE_REPEAT_TURN},
                                     idle_seconds);
    if (found->state == TURN_SUPERSEDED)
        return SUPERSEDED_FACTOR * reuse_get_hit_density(&conversations->model,
                                                         (struct reuse_class){.kind = REUSE_FIRST_TURN},
                                                         idle_seconds);
    return reuse_get_hit_density(&conversations->model, found->class, idle_seconds);
}
