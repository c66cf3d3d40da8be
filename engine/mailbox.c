/* Buffers are swapped rather than transferred, so in a steady state neither side allocates. */
#include "engine/mailbox.h"

#include "base/clock.h"

void mailbox_init(struct engine_mailbox *mailbox, void (*wake)(void *context), void *wake_context)
{
    *mailbox = (struct engine_mailbox){.idle = true, .wake = wake, .wake_context = wake_context};
    pthread_mutex_init(&mailbox->lock, nullptr);
    pthread_cond_init(&mailbox->command_ready, nullptr);
}

void mailbox_deinit(struct engine_mailbox *mailbox)
{
    buf_deinit(&mailbox->commands);
    buf_deinit(&mailbox->outputs);
    pthread_cond_destroy(&mailbox->command_ready);
    pthread_mutex_destroy(&mailbox->lock);
}

static void swap_buffers(struct buf *a, struct buf *b)
{
    struct buf old_a = *a;
    *a = *b;
    *b = old_a;
}

void mailbox_send_command(struct engine_mailbox *mailbox, struct engine_command command)
{
    pthread_mutex_lock(&mailbox->lock);
    buf_append(&mailbox->commands, (struct str){(const char *)&command, sizeof command});
    bool failed = mailbox->failed;
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->command_ready);
    /* The engine thread has exited, so the next drain fails the request. */
    if (failed && command.kind == COMMAND_SUBMIT)
        mailbox->wake(mailbox->wake_context);
}

bool mailbox_take_outputs(struct engine_mailbox *mailbox, struct buf *outputs)
{
    pthread_mutex_lock(&mailbox->lock);
    swap_buffers(&mailbox->outputs, outputs);
    bool failed = mailbox->failed;
    pthread_mutex_unlock(&mailbox->lock);
    return failed;
}

void mailbox_read_stats(struct engine_mailbox *mailbox, double timeout_seconds, struct engine_stats *stats)
{
    pthread_mutex_lock(&mailbox->lock);
    *stats = mailbox->stats;
    if (mailbox->idle)
        stats->last_step_seconds = stats->bytes_per_second = 0;
    else
        stats->stalled_seconds = clock_get_seconds() - mailbox->progress_at;
    stats->healthy = !mailbox->failed && stats->stalled_seconds < timeout_seconds;
    pthread_mutex_unlock(&mailbox->lock);
}

const char *mailbox_get_failure(struct engine_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    const char *message = mailbox->failed ? mailbox->failure.message : nullptr;
    pthread_mutex_unlock(&mailbox->lock);
    return message;
}

void mailbox_close(struct engine_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->closed = true;
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->command_ready);
}

void mailbox_abort(struct engine_mailbox *mailbox, const struct error *failure)
{
    pthread_mutex_lock(&mailbox->lock);
    if (!mailbox->closed && !mailbox->failed) {
        mailbox->failure = *failure;
        mailbox->closed = mailbox->aborted = true;
    }
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->command_ready);
}

bool mailbox_take_commands(struct engine_mailbox *mailbox, struct buf *commands, bool wait)
{
    pthread_mutex_lock(&mailbox->lock);
    if (wait) {
        mailbox->idle = true;
        while (!mailbox->commands.size && !mailbox->closed)
            pthread_cond_wait(&mailbox->command_ready, &mailbox->lock);
        mailbox->idle = false;
        mailbox->progress_at = clock_get_seconds();
    }
    swap_buffers(&mailbox->commands, commands);
    bool closed = mailbox->closed;
    pthread_mutex_unlock(&mailbox->lock);
    return !closed;
}

bool mailbox_is_closed(struct engine_mailbox *mailbox)
{
    pthread_mutex_lock(&mailbox->lock);
    bool closed = mailbox->closed;
    pthread_mutex_unlock(&mailbox->lock);
    return closed;
}

void mailbox_post_outputs(struct engine_mailbox *mailbox, struct buf *outputs,
                          const struct engine_stats *stats, bool progressed)
{
    pthread_mutex_lock(&mailbox->lock);
    mailbox->stats = *stats;
    if (progressed)
        mailbox->progress_at = clock_get_seconds();
    bool should_wake = outputs->size && !mailbox->outputs.size;
    if (should_wake)
        swap_buffers(&mailbox->outputs, outputs);
    else if (outputs->size)
        buf_append(&mailbox->outputs, buf_str(outputs));
    pthread_mutex_unlock(&mailbox->lock);
    buf_truncate(outputs, 0);
    if (should_wake)
        mailbox->wake(mailbox->wake_context);
}

void mailbox_set_failure(struct engine_mailbox *mailbox, const struct error *failure)
{
    pthread_mutex_lock(&mailbox->lock);
    if (!mailbox->closed)
        mailbox->failure = *failure;
    bool failed = mailbox->failed = !mailbox->closed || mailbox->aborted;
    pthread_mutex_unlock(&mailbox->lock);
    if (failed)
        mailbox->wake(mailbox->wake_context);
}
