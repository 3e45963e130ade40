#include "cli/json/text.h"

#include <stdlib.h>

#include "cli/cli.h"
#include "config/config.h"

json_t *vb_json_text(const char *text)
{
	char *copy = vb_format("%s", text);

	vb_make_printable(copy);
	json_t *string = json_string(copy);

	/* It is not UTF-8. */
	for (char *byte = copy; !string && *byte; byte++)
		if (*byte & 0x80)
			*byte = '?';
	string = string ?: json_string(copy);
	free(copy);
	return string;
}

const char *vb_json_get(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}
