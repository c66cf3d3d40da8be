# The assembler embeds the web page's files, so they are missing from the compiler's dependency list.

$(call objects_of,server/web/page.c): $(wildcard server/web/*.html server/web/*.css server/web/*.js)
