/* For the programs that write JSON. */
#pragma once

#include <jansson.h>

/* Any bytes as a string that is valid, and that a terminal would only show. */
json_t *vb_json_text(const char *text);
/* NULL unless the object has that member, and it is a string. */
const char *vb_json_get(const json_t *object, const char *key);
