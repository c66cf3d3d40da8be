/* Internals of the HTTP layer: listener.c accepts connections, connection.c does I/O and timeouts, parser.c
 * parses requests, and response.c serializes responses. */
#ifndef TOKAMAK_SERVER_HTTP_CONNECTION_H
#define TOKAMAK_SERVER_HTTP_CONNECTION_H

#include <llhttp.h>
#include <sys/queue.h>

#include "server/http.h"

enum { HTTP_READ_BYTES = 64 * 1024 };

enum connection_state {
    CONNECTION_IDLE,      /* between requests */
    CONNECTION_READING,   /* a request has begun */
    CONNECTION_HANDLING,  /* the handler owns the exchange */
    CONNECTION_FLUSHING,  /* the response is complete, but not yet fully sent */
    CONNECTION_LINGERING, /* write side shut down; input is discarded, so that a reset cannot lose the
                             response */
};

struct connection {
    struct http_exchange exchange; /* first, for connection_from_exchange */
    struct http_server *server;
    LIST_ENTRY(connection) link;
    uv_tcp_t tcp;
    uv_timer_t timer;
    enum connection_state state;
    int open_handles; /* the connection is freed at 0, unless the handler still has its exchange */
    bool closed, input_stopped, processing_input;
    char client[HTTP_ADDRESS_BYTES];

    struct buf input; /* pipelined bytes that are not parsed yet */
    llhttp_t parser;
    struct buf target;
    struct buf headers; /* name, NUL, value, NUL, and so on */
    size_t head_bytes, body_bytes;
    bool head_done, message_done;
    int error_status; /* 0, or why the parser stopped */
    struct error error;

    struct buf response_headers;
    bool keep_alive, chunked;

    struct buf output;  /* not yet given to libuv */
    struct buf writing; /* given to libuv, which reads it until the write ends */
    uv_write_t write;
    uint64_t charged_bytes; /* of the response budget, for `output` and `writing` */
    size_t unsent_at_last_check;
};

struct http_server {
    struct http_settings settings;
    llhttp_settings_t parser_callbacks;
    uv_tcp_t listener;
    uv_timer_t grace_timer;
    LIST_HEAD(, connection) connections;
    size_t connection_count;
    size_t body_bytes;                   /* held by all exchanges together */
    uint64_t next_descriptor_warning_ms; /* on uv_now() */
    bool keep_alive_disabled, closing;
    char read_buffer[HTTP_READ_BYTES];
};

static_assert(offsetof(struct connection, exchange) == 0);

static inline struct connection *connection_from_exchange(const struct http_exchange *exchange)
{
    return (struct connection *)exchange;
}

void connection_accept(struct http_server *server);
/* Closes the connection. Idempotent. */
void connection_close(struct connection *connection);
/* Sends as much of `output` as the kernel accepts. */
void connection_flush(struct connection *connection);
/* Takes the exchange back from the handler. May free the connection. */
void connection_end_exchange(struct connection *connection);

enum parser_outcome { PARSER_INCOMPLETE, PARSER_HEAD, PARSER_REQUEST, PARSER_REJECTED };

void parser_init_callbacks(llhttp_settings_t *callbacks);
/* Resets the parser for the next request. */
void parser_reset(struct connection *connection);
/* Consumes bytes up to the next outcome. */
enum parser_outcome parser_feed(struct connection *connection, struct str *bytes);
/* Fills in the exchange from as much of the request as has arrived. */
void parser_fill_exchange(struct connection *connection);
/* Frees the body and subtracts it from server->body_bytes. It is counted until the exchange ends, because the
 * handler's memory use is proportional to the body size. */
void parser_release_body(struct connection *connection);
bool parser_expects_continue(const struct connection *connection);

void format_socket_address(const struct sockaddr_storage *address, char text[HTTP_ADDRESS_BYTES]);

#endif
