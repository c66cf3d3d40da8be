/* POST /tokenize and /detokenize, compatible with vLLM. Each takes a parsed request and appends the response
 * body to `out`, or sets request->api_error. They run on the thread pool. */
#ifndef TOKAMAK_SERVER_API_TOKENIZE_H
#define TOKAMAK_SERVER_API_TOKENIZE_H

#include "server/api/request.h"

void tokenize_handle_request(struct request *request, struct buf *out);
void detokenize_handle_request(struct request *request, struct buf *out);

#endif
