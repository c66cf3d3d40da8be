/* O_NONBLOCK cannot replace the writer thread: it is a property of the open file, so it would also change
 * standard error for the shell and for every other process that shares it. A regular file has no reader to
 * wait for and is written directly, so that a crash loses no line. */
#include "base/log_sink.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

enum { BATCH_BYTES = 512 * 1024, FLUSH_TIMEOUT_MS = 2000 };

/* Callers append to one batch while the writer thread writes the other. */
static struct batch {
    char data[BATCH_BYTES];
    size_t size;
} batches[2];
static int filling_index;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t line_queued = PTHREAD_COND_INITIALIZER;
static atomic_bool has_writer, is_writer_busy;
static _Atomic uint64_t dropped_count;
static _Thread_local bool is_writer_thread;

static bool write_all(struct str bytes)
{
    while (bytes.size) {
        ssize_t written = write(STDERR_FILENO, bytes.data, bytes.size);
        if (written > 0)
            bytes = str_slice(bytes, (size_t)written, bytes.size);
        else if (written < 0 && errno == EAGAIN) /* O_NONBLOCK was inherited */
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else if (written == 0 || errno != EINTR)
            return false;
    }
    return true;
}

/* A write of at most PIPE_BUF bytes is atomic, so the lines of several ranks do not interleave. */
static void write_lines(struct str lines)
{
    while (lines.size) {
        const char *last_newline = lines.size > PIPE_BUF ? memrchr(lines.data, '\n', PIPE_BUF) : nullptr;
        size_t size = last_newline ? (size_t)(last_newline + 1 - lines.data) : lines.size;
        if (!write_all(str_slice(lines, 0, size)))
            for (size_t i = 0; i < size; i++)
                dropped_count += lines.data[i] == '\n';
        lines = str_slice(lines, size, lines.size);
    }
}

static struct batch *wait_for_batch(void)
{
    pthread_mutex_lock(&mutex);
    while (!batches[filling_index].size) {
        is_writer_busy = false;
        pthread_cond_wait(&line_queued, &mutex);
    }
    struct batch *batch = &batches[filling_index];
    filling_index = !filling_index;
    batches[filling_index].size = 0;
    pthread_mutex_unlock(&mutex);
    return batch;
}

[[noreturn]] static void *run_writer(void *context)
{
    (void)context;
    is_writer_thread = true;
    for (uint64_t reported_count = 0;;) {
        const struct batch *batch = wait_for_batch();
        write_lines((struct str){batch->data, batch->size});
        uint64_t count = dropped_count;
        if (count > reported_count)
            log_warning("dropped %" PRIu64 " log lines, because standard error was not read in time",
                        count - reported_count);
        reported_count = count;
    }
}

bool log_sink_start_writer(struct error *error)
{
    struct stat status;
    if (fstat(STDERR_FILENO, &status) == 0 && S_ISREG(status.st_mode))
        return true;
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
    pthread_t thread;
    int error_number = pthread_create(&thread, nullptr, run_writer, nullptr);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    if (error_number)
        return error_set_thread_failure(error, "the log's writer thread", error_number);
    pthread_detach(thread);
    has_writer = true;
    atexit(log_sink_flush);
    return true;
}

void log_sink_write(struct str line)
{
    if (!has_writer || is_writer_thread) {
        dropped_count += !write_all(line) && !is_writer_thread;
        return;
    }
    pthread_mutex_lock(&mutex);
    struct batch *batch = &batches[filling_index];
    if (line.size <= BATCH_BYTES - batch->size) {
        memcpy(batch->data + batch->size, line.data, line.size);
        batch->size += line.size;
        is_writer_busy = true;
        pthread_cond_signal(&line_queued);
    } else {
        dropped_count++;
    }
    pthread_mutex_unlock(&mutex);
}

void log_sink_flush(void)
{
    for (int waited_ms = 0; is_writer_busy && waited_ms < FLUSH_TIMEOUT_MS; waited_ms++)
        clock_sleep_ms(1);
}

uint64_t log_sink_get_dropped_count(void)
{
    return dropped_count;
}
