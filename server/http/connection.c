/* One client connection: its state machine, timeouts and buffered I/O.
 *
 * Reading continues while a request is handled, to detect a disconnect. A single timer holds the current
 * state's deadline; a response that is sent without backpressure has none. */
#include "server/http/connection.h"

#include <stdlib.h>

#include "base/memory.h"

enum {
    LINGER_MS = 5000,
    MAX_PIPELINED_BYTES = 256 * 1024, /* beyond this the rest waits in the kernel */
    MAX_RETAINED_OUTPUT_BYTES = 4096, /* a larger buffer is freed once it has been sent */
    TCP_KEEPALIVE_SECONDS = 60,
};

static void process_input(struct connection *connection);

static uv_stream_t *get_stream(struct connection *connection)
{
    return (uv_stream_t *)&connection->tcp;
}

static void update_budget_charge(struct connection *connection)
{
    response_budget_set_share(connection->server->settings.response_budget, &connection->charged_bytes,
                              connection->output.size + connection->writing.size);
}

static void destroy_connection(struct connection *connection)
{
    parser_reset(connection);
    buf_deinit(&connection->input);
    buf_deinit(&connection->output);
    buf_deinit(&connection->writing);
    update_budget_charge(connection);
    LIST_REMOVE(connection, link);
    connection->server->connection_count--;
    free(connection);
}

static void on_handle_closed(uv_handle_t *handle)
{
    struct connection *connection = handle->data;
    if (--connection->open_handles)
        return;
    if (connection->state != CONNECTION_HANDLING)
        destroy_connection(connection);
    else if (connection->exchange.on_disconnect)
        connection->exchange.on_disconnect(&connection->exchange);
}

void connection_close(struct connection *connection)
{
    if (connection->closed)
        return;
    connection->closed = true;
    uv_close((uv_handle_t *)&connection->tcp, on_handle_closed);
    uv_close((uv_handle_t *)&connection->timer, on_handle_closed);
}

static void begin_handling(struct connection *connection)
{
    parser_fill_exchange(connection);
    connection->state = CONNECTION_HANDLING;
    uv_timer_stop(&connection->timer);
}

static void reject_request(struct connection *connection)
{
    const struct http_settings *settings = &connection->server->settings;
    begin_handling(connection);
    settings->on_protocol_error(settings->context, &connection->exchange, connection->error_status,
                                connection->error.message);
}

static void on_deadline(uv_timer_t *timer)
{
    struct connection *connection = timer->data;
    size_t unsent = uv_stream_get_write_queue_size(get_stream(connection));
    if (connection->state == CONNECTION_READING) {
        connection->error_status = 408;
        error_set(&connection->error, "The request did not arrive within %g s (--request-read-timeout).",
                  (double)connection->server->settings.read_timeout_ms / 1e3);
        reject_request(connection);
    } else if (connection->writing.size && unsent < connection->unsent_at_last_check) {
        connection->unsent_at_last_check = unsent;
        uv_timer_start(timer, on_deadline, connection->server->settings.idle_timeout_ms, 0);
    } else {
        connection_close(connection);
    }
}

static void set_deadline(struct connection *connection, uint64_t timeout_ms)
{
    if (!connection->closed)
        uv_timer_start(&connection->timer, on_deadline, timeout_ms, 0);
}

static void on_written(uv_write_t *write, int status)
{
    struct connection *connection = write->data;
    buf_deinit(&connection->writing);
    if (status || connection->closed) {
        connection_close(connection);
        return;
    }
    if (connection->state != CONNECTION_READING)
        uv_timer_stop(&connection->timer);
    connection_flush(connection);
    if (connection->writing.size)
        return;
    if (connection->state != CONNECTION_HANDLING)
        process_input(connection);
    else if (connection->exchange.on_drained)
        connection->exchange.on_drained(&connection->exchange);
}

static void write_output(struct connection *connection)
{
    struct buf *output = &connection->output;
    if (connection->closed)
        buf_deinit(output);
    if (!output->size || connection->writing.size)
        return;

    uv_buf_t bytes = {.base = output->data, .len = output->size};
    int sent = uv_try_write(get_stream(connection), &bytes, 1);
    if (sent < 0 && sent != UV_EAGAIN) {
        connection_close(connection);
        return;
    }
    if (sent > 0)
        bytes = (uv_buf_t){.base = bytes.base + sent, .len = bytes.len - (size_t)sent};
    if (!bytes.len) {
        if (output->capacity > MAX_RETAINED_OUTPUT_BYTES)
            buf_deinit(output);
        else
            buf_truncate(output, 0);
        return;
    }

    connection->writing = *output;
    *output = (struct buf){};
    connection->write.data = connection;
    if (uv_write(&connection->write, get_stream(connection), &bytes, 1, on_written))
        connection_close(connection);
    connection->unsent_at_last_check = uv_stream_get_write_queue_size(get_stream(connection));
    if (connection->state != CONNECTION_READING)
        set_deadline(connection, connection->server->settings.idle_timeout_ms);
}

void connection_flush(struct connection *connection)
{
    write_output(connection);
    update_budget_charge(connection);
}

static bool is_accepting_input(const struct connection *connection)
{
    return !connection->closed &&
           (connection->state == CONNECTION_IDLE || connection->state == CONNECTION_READING);
}

/* Once a response is sent, prepares for the next request or starts closing. */
static void finish_response(struct connection *connection)
{
    if (connection->state != CONNECTION_FLUSHING || connection->writing.size || connection->closed)
        return;
    if (connection->server->closing) {
        connection_close(connection);
    } else if (connection->keep_alive) {
        connection->state = CONNECTION_IDLE;
        parser_reset(connection);
        set_deadline(connection, connection->server->settings.idle_timeout_ms);
    } else {
        connection->state = CONNECTION_LINGERING;
        uv_os_fd_t fd;
        if (uv_fileno((uv_handle_t *)&connection->tcp, &fd) || shutdown(fd, SHUT_WR))
            connection_close(connection);
        set_deadline(connection, LINGER_MS);
    }
}

static void dispatch_head(struct connection *connection)
{
    const struct http_settings *settings = &connection->server->settings;
    parser_fill_exchange(connection);
    settings->on_head(settings->context, &connection->exchange);
    if (connection->state == CONNECTION_READING && parser_expects_continue(connection)) {
        buf_append(&connection->output, STR("HTTP/1.1 100 Continue\r\n\r\n"));
        connection_flush(connection);
    }
}

/* Dispatches requests from `bytes` while each is handled synchronously. Returns the unconsumed bytes. */
static struct str consume_input(struct connection *connection, struct str bytes)
{
    const struct http_settings *settings = &connection->server->settings;
    connection->processing_input = true;
    for (finish_response(connection); bytes.size && is_accepting_input(connection);
         finish_response(connection)) {
        bool was_idle = connection->state == CONNECTION_IDLE;
        enum parser_outcome outcome = parser_feed(connection, &bytes);
        if (outcome == PARSER_REQUEST) {
            begin_handling(connection);
            settings->on_request(settings->context, &connection->exchange);
        } else if (outcome == PARSER_REJECTED) {
            reject_request(connection);
        } else {
            if (was_idle && connection->state == CONNECTION_READING)
                set_deadline(connection, settings->read_timeout_ms);
            if (outcome == PARSER_HEAD)
                dispatch_head(connection);
        }
    }
    connection->processing_input = false;
    return connection->state == CONNECTION_LINGERING ? (struct str){} : bytes;
}

static void on_allocate(uv_handle_t *handle, size_t suggested_bytes, uv_buf_t *buffer)
{
    (void)suggested_bytes;
    struct connection *connection = handle->data;
    *buffer = uv_buf_init(connection->server->read_buffer, HTTP_READ_BYTES);
}

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *buffer)
{
    struct connection *connection = stream->data;
    if (size == UV_EOF && connection->state == CONNECTION_FLUSHING) {
        connection->keep_alive = false; /* the client may have half-closed and still be reading */
        return;
    }
    if (size < 0) {
        connection_close(connection);
        return;
    }
    struct str bytes = {buffer->base, (size_t)size};
    if (!connection->input.size)
        bytes = consume_input(connection, bytes);
    if (bytes.size)
        buf_append(&connection->input, bytes);
    if (connection->input.size > MAX_PIPELINED_BYTES && !connection->closed) {
        uv_read_stop(stream);
        connection->input_stopped = true;
    }
}

static void process_input(struct connection *connection)
{
    if (connection->processing_input)
        return;
    struct buf *input = &connection->input;
    struct str rest = consume_input(connection, buf_str(input));
    if (rest.size)
        buf_consume(input, input->size - rest.size);
    else
        buf_deinit(input);
    if (connection->input_stopped && input->size <= MAX_PIPELINED_BYTES && !connection->closed) {
        connection->input_stopped = false;
        uv_read_start(get_stream(connection), on_allocate, on_read);
    }
}

void connection_end_exchange(struct connection *connection)
{
    const struct http_settings *settings = &connection->server->settings;
    if (connection->closed)
        connection->exchange.status = HTTP_CLIENT_CLOSED_REQUEST;
    settings->on_end(settings->context, &connection->exchange);
    parser_release_body(connection);
    connection->state = CONNECTION_FLUSHING;
    if (connection->open_handles)
        process_input(connection);
    else
        destroy_connection(connection);
}

void connection_accept(struct http_server *server)
{
    struct connection *connection = memory_alloc(1, sizeof *connection);
    connection->server = server;
    LIST_INSERT_HEAD(&server->connections, connection, link);
    server->connection_count++;
    uv_tcp_init(server->listener.loop, &connection->tcp);
    uv_timer_init(server->listener.loop, &connection->timer);
    connection->tcp.data = connection->timer.data = connection;
    connection->open_handles = 2;
    parser_reset(connection);

    struct sockaddr_storage peer;
    int peer_size = sizeof peer;
    if (uv_accept((uv_stream_t *)&server->listener, get_stream(connection)) ||
        uv_tcp_getpeername(&connection->tcp, (struct sockaddr *)&peer, &peer_size) ||
        uv_read_start(get_stream(connection), on_allocate, on_read)) {
        connection_close(connection);
        return;
    }
    format_socket_address(&peer, connection->client);
    uv_tcp_nodelay(&connection->tcp, 1);
    uv_tcp_keepalive(&connection->tcp, 1, TCP_KEEPALIVE_SECONDS);
    set_deadline(connection, server->settings.idle_timeout_ms);
}
