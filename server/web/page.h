/* The web page at "/": a chat and live charts in one document, built into the program. */
#ifndef TOKAMAK_SERVER_WEB_PAGE_H
#define TOKAMAK_SERVER_WEB_PAGE_H

#include "server/http.h"

/* Ends the exchange with the page. Event loop only. */
void page_send(struct http_exchange *exchange);

#endif
