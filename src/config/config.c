#include "config/config.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

/* A locally administered OUI, which no vendor owns, and a part that no program has a table for. */
#define DEFAULT_VENDOR_ID 0x027662
#define DEFAULT_PART_ID 30306
#define MAX_VENDOR_ID 0xffffff

/* Spelled out, because <ctype.h> follows the locale of the program that we are loaded into. */
#define SPACES " \t\r\n"
#define DIGITS "0123456789"
#define NAME_CHARACTERS DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_-."

static const struct {
	const char *name;
	const char *device_prefix;
	bool takes_interface;
} kinds[] = {
	[VB_DEVICE_IB] = { .name = "ib", .device_prefix = "vb_ib" },
	[VB_DEVICE_IWARP] = { .name = "iwarp", .device_prefix = "vb_iw", .takes_interface = true },
	[VB_DEVICE_ROCE] = { .name = "roce", .device_prefix = "vb_roce", .takes_interface = true },
	[VB_DEVICE_LINK] = { .name = "link", .device_prefix = "vb_link" },
};

#define KIND_COUNT (sizeof(kinds) / sizeof(kinds[0]))

void vb_make_printable(char *text)
{
	for (unsigned char *byte = (unsigned char *)text; *byte; byte++) {
		bool is_c1_control = byte[0] == 0xc2 && byte[1] >= 0x80 && byte[1] < 0xa0;

		if (is_c1_control)
			byte[1] = '?';
		if (is_c1_control || *byte < ' ' || *byte == 0x7f)
			*byte = '?';
	}
}

__attribute__((format(printf, 3, 4))) static bool refuse(char *why, size_t why_size,
							 const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(why, why_size, format, arguments);
	va_end(arguments);
	vb_make_printable(why);
	return false;
}

char *vb_trim(char *text)
{
	size_t length = strlen(text);

	while (length && strchr(SPACES, text[length - 1]))
		text[--length] = '\0';
	return text + strspn(text, SPACES);
}

char *vb_split(char *text, char separator)
{
	char *rest = strchr(text, separator);

	if (!rest)
		return NULL;
	*rest = '\0';
	return vb_trim(rest + 1);
}

/* Names end up in paths and socket addresses, so they are kept plain. */
static bool copy_name(char *name, size_t size, const char *text, char *why, size_t why_size)
{
	size_t length = strlen(text);

	if (!length || length >= size || text[0] == '.' || text[0] == '-' ||
	    strspn(text, NAME_CHARACTERS) != length)
		return refuse(
			why, why_size,
			"bad name '%.64s'; use 1 to %zu letters, digits, '_', '-' and '.', not starting with '-' or '.'",
			text, size - 1);
	memcpy(name, text, length + 1);
	return true;
}

/* Absolute, so that it still means the same after the program changes its folder. */
static bool copy_path(char *path, size_t size, const char *text, char *why, size_t why_size)
{
	char base[VB_FABRIC_MAX] = "";

	if (text[0] != '/' && !getcwd(base, sizeof(base)))
		return refuse(why, why_size, "cannot find the current folder: %s", strerror(errno));
	if ((size_t)snprintf(path, size, "%s%s%s", base, *base ? "/" : "", text) >= size)
		return refuse(why, why_size, "the path is longer than %zu bytes", size - 1);
	return true;
}

static bool parse_kind(enum vb_device_kind *kind, const char *text, char *why, size_t why_size)
{
	char choices[64];
	size_t used = 0;

	for (size_t i = 0; i < KIND_COUNT; i++) {
		if (strcasecmp(text, kinds[i].name) == 0) {
			*kind = (enum vb_device_kind)i;
			return true;
		}
		used += snprintf(choices + used, sizeof(choices) - used, "%s%s", i ? ", " : "",
				 kinds[i].name);
	}
	return refuse(why, why_size, "unknown device kind '%.64s'; the choices are: %s", text,
		      choices);
}

static unsigned int count_of_kind(const struct vb_config *config, enum vb_device_kind kind)
{
	unsigned int count = 0;

	for (unsigned int i = 0; i < config->device_count; i++)
		count += config->devices[i].kind == kind;
	return count;
}

/* A shell leaves the "~" in "link:~/driver.so" alone. */
static bool copy_driver(struct vb_device_config *device, const char *text, char *why,
			size_t why_size)
{
	const char *home = getenv("HOME");
	char path[VB_FABRIC_MAX];

	if (!text || !*text)
		return refuse(why, why_size,
			      "a link device needs its driver, as in link:./my_driver.so");
	bool at_home = home && strncmp(text, "~/", 2) == 0;

	(void)snprintf(path, sizeof(path), "%s%s", at_home ? home : "", text + at_home);
	text = strncmp(path, "./", 2) == 0 && path[2] != '/' ? path + 2 : path;
	return copy_path(device->driver, sizeof(device->driver), text, why, why_size);
}

/* A path may hold "=" too, but only in its last part could that start a name. */
static char *split_name(char *text)
{
	char *sign = strrchr(text, '='), *colon = strchr(text, ':');

	return !sign || (colon && colon < sign && strchr(sign, '/')) ? NULL : vb_split(sign, '=');
}

/* KIND[:INTERFACE][=NAME] or link:PATH[=NAME] */
static bool add_device(struct vb_config *config, char *text, char *why, size_t why_size)
{
	struct vb_device_config device = { 0 };
	const char *name = split_name(text);
	const char *interface = vb_split(text, ':');

	if (config->device_count == VB_MAX_DEVICES)
		return refuse(why, why_size, "more than %d devices", VB_MAX_DEVICES);
	if (!parse_kind(&device.kind, vb_trim(text), why, why_size))
		return false;

	if (device.kind == VB_DEVICE_LINK) {
		if (!copy_driver(&device, interface, why, why_size))
			return false;
		interface = NULL;
	}
	if (interface && !kinds[device.kind].takes_interface)
		return refuse(why, why_size,
			      "an %s device uses no network interface; drop ':%.64s'",
			      kinds[device.kind].name, interface);
	if (interface &&
	    !copy_name(device.interface, sizeof(device.interface), interface, why, why_size))
		return false;

	if (!name)
		snprintf(device.name, sizeof(device.name), "%s%u", kinds[device.kind].device_prefix,
			 count_of_kind(config, device.kind));
	else if (!copy_name(device.name, sizeof(device.name), name, why, why_size))
		return false;
	for (unsigned int i = 0; i < config->device_count; i++)
		if (strcmp(config->devices[i].name, device.name) == 0)
			return refuse(why, why_size, "two devices are named '%s'", device.name);

	config->devices[config->device_count++] = device;
	return true;
}

/* As vb_split, but "\," stands for a comma. */
static char *split_device(char *text)
{
	char *from = text, *to = text;

	for (; *from && *from != ','; *to++ = *from++)
		from += from[0] == '\\' && from[1] == ',';
	char *rest = *from ? vb_trim(from + 1) : NULL;

	*to = '\0';
	return rest;
}

void vb_device_format(const struct vb_device_config *device, char text[VB_DEVICE_TEXT_MAX])
{
	const char *detail = device->kind == VB_DEVICE_LINK ? device->driver : device->interface;
	char *at = stpcpy(stpcpy(text, kinds[device->kind].name), *detail ? ":" : "");

	for (; *detail; *at++ = *detail++)
		if (*detail == ',')
			*at++ = '\\';
	stpcpy(stpcpy(at, "="), device->name);
}

static bool parse_devices(struct vb_config *config, char *text, char *why, size_t why_size)
{
	config->device_count = 0;
	/* A comma at the very end is harmless. */
	while (text && *text) {
		char *rest = split_device(text);

		if (!add_device(config, text, why, why_size))
			return false;
		text = rest;
	}
	return true;
}

/* Decimal, or hexadecimal after 0x, as ibv_devinfo prints them. A leading 0 is not octal. */
static bool parse_number(uint32_t *number, const char *text, uint32_t max)
{
	bool is_hex = strncasecmp(text, "0x", 2) == 0;
	const char *digits = is_hex ? text + 2 : text;
	unsigned long long value = strtoull(digits, NULL, is_hex ? 16 : 10);

	if (!*digits || digits[strspn(digits, is_hex ? DIGITS "abcdefABCDEF" : DIGITS)] ||
	    value > max)
		return false;
	*number = (uint32_t)value;
	return true;
}

static bool parse_ids(struct vb_config *config, char *text, char *why, size_t why_size)
{
	const char *part = vb_split(text, ':');
	const char *vendor = vb_trim(text);

	if (!part)
		return refuse(why, why_size, "'%.64s' is not VENDOR:PART, such as 0x02c9:4099",
			      vendor);
	if (!parse_number(&config->vendor_id, vendor, MAX_VENDOR_ID))
		return refuse(why, why_size,
			      "bad vendor '%.64s'; use a decimal or 0x number up to %#x", vendor,
			      MAX_VENDOR_ID);
	if (!parse_number(&config->part_id, part, UINT32_MAX))
		return refuse(why, why_size,
			      "bad part '%.64s'; use a decimal or 0x number up to %#x", part,
			      UINT32_MAX);
	return true;
}

static bool parse_fabric(struct vb_config *config, char *text, char *why, size_t why_size)
{
	if (!strchr(text, '/') && strcmp(text, ".") != 0 && strcmp(text, "..") != 0)
		return copy_name(config->fabric, VB_FABRIC_NAME_MAX, text, why, why_size);
	return copy_path(config->fabric, sizeof(config->fabric), text, why, why_size);
}

static bool parse_capture(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return copy_path(config->capture, sizeof(config->capture), text, why, why_size);
}

static bool parse_trace(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return copy_path(config->trace, sizeof(config->trace), text, why, why_size);
}

static bool parse_mpa(struct vb_config *config, char *text, char *why, size_t why_size)
{
	while (text && *text) {
		char *rest = vb_split(text, ',');
		const char *word = vb_trim(text);

		if (strcasecmp(word, "crc") == 0)
			config->crc = VB_CRC_ALWAYS;
		else if (strcasecmp(word, "no-crc") == 0)
			config->crc = VB_CRC_IF_ASKED;
		else if (strcasecmp(word, "no-p2p") == 0)
			config->client_sends_first = true;
		else
			return refuse(why, why_size,
				      "bad value '%.64s'; the choices are: crc, no-crc, no-p2p",
				      word);
		text = rest;
	}
	return true;
}

static bool parse_switch(bool *on, const char *text, char *why, size_t why_size)
{
	static const char *const words[][2] = {
		{ "1", "0" }, { "yes", "no" }, { "true", "false" }, { "on", "off" }
	};

	for (size_t i = 0; i < sizeof(words) / sizeof(words[0]); i++) {
		*on = strcasecmp(text, words[i][0]) == 0;
		if (*on || strcasecmp(text, words[i][1]) == 0)
			return true;
	}
	return refuse(why, why_size,
		      "bad value '%.64s'; the choices are: 1, yes, true, on, 0, no, false, off",
		      text);
}

static bool parse_verbosity(struct vb_config *config, enum vb_verbosity level, const char *text,
			    char *why, size_t why_size)
{
	bool on;

	if (!parse_switch(&on, text, why, why_size))
		return false;
	if (on)
		config->verbosity = level;
	return true;
}

static bool parse_check(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return parse_switch(&config->check, text, why, why_size);
}

static bool parse_report(struct vb_config *config, char *text, char *why, size_t why_size)
{
	config->check = true;
	return copy_path(config->report, sizeof(config->report), text, why, why_size);
}

static bool parse_suppress(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return copy_path(config->suppressions, sizeof(config->suppressions), text, why, why_size);
}

static bool parse_quiet(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return parse_verbosity(config, VB_QUIET, text, why, why_size);
}

static bool parse_debug(struct vb_config *config, char *text, char *why, size_t why_size)
{
	return parse_verbosity(config, VB_DEBUG, text, why, why_size);
}

static bool parse_chaos(struct vb_config *config, char *text, char *why, size_t why_size)
{
	config->chaos = true;
	return parse_number(&config->seed, text, UINT32_MAX) ||
	       refuse(why, why_size, "bad seed '%.64s'; use a decimal or 0x number up to %u", text,
		      UINT32_MAX);
}

static bool parse_fail(struct vb_config *config, char *text, char *why, size_t why_size)
{
	(void)snprintf(config->fail, sizeof(config->fail), "%s", text);
	return true;
}

const struct vb_option vb_options[] = {
	{
		.flag = "--device",
		.variable = "VERBENA_DEVICE",
		.argument = "KIND[:INTERFACE][=NAME],...",
		.help = "the devices that the program sees: ib (default), roce, iwarp or link:PATH",
		.is_list = true,
		.parse = parse_devices,
	},
	{
		.flag = "--ids",
		.variable = "VERBENA_IDS",
		.argument = "VENDOR:PART",
		.help = "the ids that the devices report, in decimal or with 0x",
		.parse = parse_ids,
	},
	{
		.flag = "--fabric",
		.variable = "VERBENA_FABRIC",
		.argument = "NAME|DIR",
		.help = "ib devices reach only those on the same fabric (default: default)",
		.parse = parse_fabric,
	},
	{
		.flag = "--mpa",
		.variable = "VERBENA_MPA",
		.argument = "crc|no-crc|no-p2p,...",
		.help = "what iwarp devices ask for (default: p2p, and a CRC between hosts)",
		.is_list = true,
		.parse = parse_mpa,
	},
	{
		.flag = "--chaos",
		.variable = "VERBENA_CHAOS",
		.argument = "SEED",
		.help = "do what is legal but rare on hardware, as this number decides",
		.overrides = VB_CHAOS_SUPERVISOR_VARIABLE,
		.parse = parse_chaos,
	},
	{
		.flag = "--fail",
		.variable = "VERBENA_FAIL",
		.argument = "RULE,...",
		.help = "inject a fault, such as ibv_reg_mr:3=ENOMEM or port-down:100=2s",
		.overrides = VB_FAIL_SUPERVISOR_VARIABLE,
		.is_list = true,
		.parse = parse_fail,
	},
	{
		.flag = "--check",
		.variable = "VERBENA_CHECK",
		.help = "find the program's RDMA bugs, and fail if it has any",
		.overrides = VB_SUPERVISOR_VARIABLE,
		.parse = parse_check,
	},
	{
		.flag = "--report",
		.variable = "VERBENA_REPORT",
		.argument = "FILE",
		.help = "check, and write the findings as JSON, or as SARIF if FILE ends in .sarif",
		.overrides = VB_SUPERVISOR_VARIABLE,
		.parse = parse_report,
	},
	{
		.flag = "--suppress",
		.variable = "VERBENA_SUPPRESS",
		.argument = "FILE",
		.help = "when checking, ignore the findings that its RULE:PATTERN lines match",
		.overrides = VB_SUPERVISOR_VARIABLE,
		.parse = parse_suppress,
	},
	{
		.flag = "--capture",
		.variable = "VERBENA_CAPTURE",
		.argument = "FILE",
		.help = "write the packets to a file for Wireshark",
		.parse = parse_capture,
	},
	{
		.flag = "--trace",
		.variable = "VERBENA_TRACE",
		.argument = "FILE",
		.help = "write a timeline of requests and events to a file for Perfetto",
		.parse = parse_trace,
	},
	{
		.flag = "--quiet",
		.variable = "VERBENA_QUIET",
		.help = "do not print the cause of errors",
		.overrides = "VERBENA_DEBUG",
		.parse = parse_quiet,
	},
	{
		.flag = "--debug",
		.variable = "VERBENA_DEBUG",
		.help = "also print ordinary events, such as flushes and disconnects",
		.overrides = "VERBENA_QUIET",
		.parse = parse_debug,
	},
	{ 0 },
};

static bool is_blank(const char *text)
{
	return !text[strspn(text, SPACES)];
}

bool vb_option_apply(const struct vb_option *option, struct vb_config *config, const char *value,
		     char *why, size_t why_size)
{
	char text[VB_FABRIC_MAX];

	if (is_blank(value))
		return refuse(why, why_size, "the value is empty");
	if ((size_t)snprintf(text, sizeof(text), "%s", value) >= sizeof(text))
		return refuse(why, why_size, "the value is longer than %zu bytes",
			      sizeof(text) - 1);
	return option->parse(config, vb_trim(text), why, why_size);
}

bool vb_config_load(struct vb_config *config, char *why, size_t why_size)
{
	*config = (struct vb_config){
		.devices = { { .kind = VB_DEVICE_IB, .name = "vb_ib0" } },
		.device_count = 1,
		.vendor_id = DEFAULT_VENDOR_ID,
		.part_id = DEFAULT_PART_ID,
		.fabric = "default",
		.verbosity = VB_ERRORS,
	};

	for (const struct vb_option *option = vb_options; option->flag; option++) {
		const char *value = getenv(option->variable);
		char reason[VB_REASON_MAX];

		if (value && !is_blank(value) &&
		    !vb_option_apply(option, config, value, reason, sizeof(reason)))
			return refuse(why, why_size, "%s: %s", option->variable, reason);
	}
	return true;
}
