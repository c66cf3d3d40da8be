/* Converts a job's engine events to response chunks.
 *
 * Each token is serialized as its own event on arrival, and a step's events are sent in one write per stream.
 * Under backpressure nothing is serialized: the choices accumulate a backlog, which is later sent SLICE_BYTES
 * at a time. If the event loop falls behind the engine, several steps share one write. */
#include <math.h>

#include "base/clock.h"
#include "base/memory.h"
#include "server/job.h"
#include "server/reservation.h"

enum {
    SLICE_BYTES = 64 * 1024,
    MAX_SENDS_PER_ITERATION = 64, /* one system call each: about 0.5 ms before yielding to other work */
};

static const struct api_error NONFINITE_LOGITS = {
    .kind = API_ERROR_NONFINITE_LOGITS,
    .message = "the model's logits for this request are not finite (NaN or infinity): its activations have "
               "overflowed",
};

static void mark_send_pending(struct job *job)
{
    if (job->is_send_pending)
        return;
    job->is_send_pending = true;
    TAILQ_INSERT_TAIL(&job->service->pending_sends, job, pending_send_link);
}

static void release_submission(struct submission *submission)
{
    if (submission->handle)
        engine_release_request(submission->job->service->engine, submission->handle, submission->called_tool);
    submission->handle = nullptr;
}

void generation_stop(struct job *job, enum metric_outcome outcome)
{
    for (uint32_t i = 0; job->submissions && i < job->request.prompt_count; i++)
        release_submission(&job->submissions[i]);
    job->service->metrics.outcomes[outcome] += job->running;
    job->running = 0;
}

static void write_delta(struct job *job, struct choice *choice)
{
    while (job->state == JOB_STREAMING) {
        if (job->out.size > SLICE_BYTES || http_has_backpressure(job->exchange))
            job->state = JOB_STREAMING_BACKLOG;
        else if (!job->kind.handler->write_delta(choice, &job->out))
            return;
    }
}

static void send_stream(struct job *job)
{
    if (job->state == JOB_STREAMING_BACKLOG) {
        job->state = JOB_STREAMING;
        for (uint32_t i = 0; i < job->response.choice_count && job->state == JOB_STREAMING; i++) {
            write_delta(job, &job->response.choices[job->next_choice_index]);
            job->next_choice_index = (job->next_choice_index + 1) % job->response.choice_count;
        }
    }
    if (!job->running && job->state == JOB_STREAMING) {
        if (job->kind.handler->write_stream_end)
            job->kind.handler->write_stream_end(&job->response, &job->out);
        job_end_stream(job);
        return;
    }
    http_send_chunk(job->exchange, buf_str(&job->out));
    if (job->out.capacity > SLICE_BYTES)
        buf_deinit(&job->out);
    buf_truncate(&job->out, 0);
    if (job->state == JOB_STREAMING_BACKLOG && !http_has_backpressure(job->exchange)) {
        mark_send_pending(job);
        uv_async_send(&job->service->wake);
    }
}

static void on_drained(struct http_exchange *exchange)
{
    struct job *job = exchange->owner;
    if (job->state == JOB_STREAMING_BACKLOG)
        send_stream(job);
}

static void record_token_time(struct job *job, const struct submission *submission, struct token_times *times)
{
    struct metrics *metrics = &job->service->metrics;
    double now_seconds = job->service->event_batch_seconds;
    metrics->generation_tokens++;
    if (times->first_seconds > 0) {
        metrics_observe(metrics, METRIC_INTER_TOKEN, now_seconds - times->last_seconds);
    } else {
        metrics_observe(metrics, METRIC_FIRST_TOKEN, now_seconds - job->arrived_seconds);
        metrics_observe(metrics, METRIC_PREFILL, fmax(0, now_seconds - submission->started_seconds));
        times->first_seconds = now_seconds;
        if (job->first_token_seconds == 0)
            job->first_token_seconds = now_seconds;
    }
    times->last_seconds = now_seconds;
}

static void record_choice_metrics(struct job *job, const struct choice *choice)
{
    struct metrics *metrics = &job->service->metrics;
    const struct token_times *times = &job->times[choice->index];
    double token_count = (double)choice->tokens.count,
           decode_seconds = times->last_seconds - times->first_seconds;
    metrics->outcomes[choice->state == CHOICE_STOPPED ? OUTCOME_STOP : OUTCOME_LENGTH]++;
    metrics_observe(metrics, METRIC_END_TO_END, job->service->event_batch_seconds - job->arrived_seconds);
    metrics_observe(metrics, METRIC_DECODE, decode_seconds);
    metrics_observe(metrics, METRIC_PROMPT_TOKENS,
                    (double)job->request.prompts[choice->prompt_index].tokens.count);
    metrics_observe(metrics, METRIC_GENERATION_TOKENS, token_count);
    if (token_count > 1)
        metrics_observe(metrics, METRIC_PER_OUTPUT_TOKEN, decode_seconds / (token_count - 1));
}

static void record_prompt_metrics(struct job *job, uint32_t prompt_index)
{
    uint32_t choice_count = job->request.engine.choice_count;
    double max_token_count = 0;
    for (uint32_t i = prompt_index * choice_count; i < (prompt_index + 1) * choice_count; i++)
        max_token_count = fmax(max_token_count, (double)job->response.choices[i].tokens.count);
    metrics_observe(&job->service->metrics, METRIC_MAX_GENERATION_TOKENS, max_token_count);
}

static void advance_choice(struct submission *submission, struct choice *choice,
                           const struct engine_event *event)
{
    struct job *job = submission->job;
    if (event->kind == ENGINE_TOKEN)
        record_token_time(job, submission, &job->times[choice->index]);
    choice_apply_event(choice, event);
    if (choice->state) {
        record_choice_metrics(job, choice);
        submission->called_tool = submission->called_tool || choice->call_count;
        job->running--;
        if (--submission->running == 0) {
            record_prompt_metrics(job, choice->prompt_index);
            release_submission(submission);
        } else if (!event->finish) {
            engine_cancel_choice(job->service->engine, submission->handle, event->choice);
        }
    }
    write_delta(job, choice);
    if (job->out.size || job->state == JOB_STREAMING_BACKLOG || !job->running)
        mark_send_pending(job);
}

static void on_event(void *context, const struct engine_event *event)
{
    struct service *service = context;
    struct submission *submission = event->context;
    struct job *job = submission->job;
    uint32_t prompt_index = (uint32_t)(submission - job->submissions);
    if (event->finish == ENGINE_FINISH_ERROR)
        return; /* the daemon is about to end every job, with the engine's reason */
    if (event->finish == ENGINE_FINISH_NONFINITE_LOGITS) {
        job_fail(job, &NONFINITE_LOGITS);
    } else if (event->kind == ENGINE_STARTED) {
        submission->started_seconds = job->submitted_seconds + event->queue_seconds;
        job->response.usage.cached_tokens += event->cached_tokens;
        service->metrics.prompt_tokens += job->request.prompts[prompt_index].tokens.count;
        metrics_observe(&service->metrics, METRIC_QUEUE, event->queue_seconds);
    } else if (event->kind == ENGINE_PROMPT_TOKEN) {
        response_add_prompt_score(&job->response, prompt_index, event->logprobs);
    } else {
        uint32_t index = prompt_index * job->request.engine.choice_count + event->choice;
        advance_choice(submission, &job->response.choices[index], event);
        if (job->response.usage.completion_tokens > job->reserved_token_count && !reservation_extend(job))
            job_fail(job, &job->request.api_error);
    }
}

void generation_deliver_events(struct service *service)
{
    service->event_batch_seconds = clock_get_seconds();
    engine_drain_events(service->engine, on_event, service);
    /* A stream with a backlog is appended to the list again, after this job. */
    struct job *last = TAILQ_LAST(&service->pending_sends, job_list);
    for (int sends = 0; last && sends < MAX_SENDS_PER_ITERATION; sends++) {
        struct job *job = TAILQ_FIRST(&service->pending_sends);
        TAILQ_REMOVE(&service->pending_sends, job, pending_send_link);
        if (job == last)
            last = nullptr;
        job->is_send_pending = false;
        if (job_is_streaming(job))
            send_stream(job);
        else
            job_send_non_streaming(job);
    }
    if (!TAILQ_EMPTY(&service->pending_sends))
        uv_async_send(&service->wake);
}

static bool submit_prompt(struct job *job, uint32_t prompt_index)
{
    struct submission *submission = &job->submissions[prompt_index];
    struct engine_request request = request_make_engine_request(&job->request, prompt_index);
    struct error error;
    request.context = submission;
    if (job->key_index >= 0) {
        const struct options *options = job->service->options;
        request.tenant = (struct str){(const char *)&job->key_index, sizeof job->key_index};
        request.is_cache_per_tenant = !options->share_prefix_cache;
        request.is_priority_per_tenant = options->scheduling_policy != OPTION_SCHEDULING_PRIORITY;
    }
    *submission = (struct submission){.job = job, .running = request.choice_count};
    submission->handle = engine_submit_request(job->service->engine, &request, &error);
    return submission->handle || api_error_reject_with_cause(&job->request.api_error, &error);
}

void generation_start(struct job *job)
{
    const struct api_handler *handler = job->kind.handler;
    response_init(&job->response, &job->request, handler->id_prefix);
    job->submissions = memory_alloc(job->request.prompt_count, sizeof *job->submissions);
    job->times = memory_alloc(job->response.choice_count, sizeof *job->times);
    job->submitted_seconds = clock_get_seconds();
    for (uint32_t i = 0; i < job->request.prompt_count; i++) {
        if (!submit_prompt(job, i)) {
            job_fail(job, &job->request.api_error);
            return;
        }
    }
    job->running = job->response.choice_count;
    job->state = job->request.stream ? JOB_STREAMING : JOB_GENERATING;
    if (!job->request.stream)
        return;
    job->exchange->on_drained = on_drained;
    http_begin_stream(job->exchange, "text/event-stream; charset=utf-8");
    if (handler->write_stream_start)
        handler->write_stream_start(&job->response, &job->out);
    send_stream(job);
}
