/* A rule is WHAT[@WHERE][:WHEN][=VALUE]. Each step gives NULL, or what is wrong. */
#include "chaos/rule.h"

#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/status.h"
#include "os/clock.h"
#include "util/compiler.h"

#define LARGEST_ERRNO 133
#define LARGEST_NUMBER (UINT64_C(1) << 53) /* so that no sum of two wraps */
#define KIB UINT64_C(1024)

const char *const vb_fail_forms[] = {
	"VERB[:N[+]]=ERRNO        the Nth call fails, as in ibv_reg_mr:3=ENOMEM",
	"send[:N[+]]=STATUS       the Nth send request fails, as in send:10=RETRY_EXC_ERR",
	"recv[:N[+]]=STATUS       the Nth receive fails, as in recv=LOC_PROT_ERR",
	"port-down[:WHEN][=TIME]  the port goes down, and after TIME up, as in port-down:100=2s",
	"link-cut[:WHEN][=TIME]   traffic stops although the port stays active",
	"link-delay[:WHEN]=TIME   each send request leaves that much later",
	"remove[:WHEN]            the device is removed",
	"memlock=SIZE             a process can register only so much, as in memlock=64K",
	"WHEN is N, for the Nth send request, or a TIME such as 0s, 500us or 20ms.",
	"@DEVICE or @qpN before the colon narrows a rule, as in send@qp2:5=REM_ACCESS_ERR.",
	NULL,
};

static const char *const kinds[] = {
	[VB_FAIL_SEND] = "send",	 [VB_FAIL_RECEIVE] = "recv",
	[VB_FAIL_MEMLOCK] = "memlock",	 [VB_FAIL_PORT_DOWN] = "port-down",
	[VB_FAIL_LINK_CUT] = "link-cut", [VB_FAIL_LINK_DELAY] = "link-delay",
	[VB_FAIL_REMOVE] = "remove",
};

struct unit {
	const char *name;
	uint64_t size;
};

static const struct unit no_unit[] = { { "", 1 }, { 0 } };
static const struct unit times[] = {
	{ "us", VB_MICROSECOND }, { "ms", VB_MILLISECOND }, { "s", VB_SECOND }, { 0 }
};
static const struct unit sizes[] = {
	{ "", 1 },	    { "b", 1 },		 { "k", KIB },	       { "kb", KIB },
	{ "kib", KIB },	    { "m", KIB << 10 },	 { "mb", KIB << 10 },  { "mib", KIB << 10 },
	{ "g", KIB << 20 }, { "gb", KIB << 20 }, { "gib", KIB << 20 }, { 0 },
};

static bool parse_quantity(uint64_t *quantity, const char *text, const struct unit *units)
{
	size_t digits = strspn(text, "0123456789");
	uint64_t number = strtoull(text, NULL, 10);
	const char *suffix = text + digits + strspn(text + digits, " ");

	for (const struct unit *unit = units; digits && unit->name; unit++) {
		if (strcasecmp(suffix, unit->name) == 0 && number <= LARGEST_NUMBER / unit->size) {
			*quantity = number * unit->size;
			return true;
		}
	}
	return false;
}

static bool parse_count(uint64_t *count, const char *text)
{
	return parse_quantity(count, text, no_unit) && *count;
}

/* A verb's variants are counted with it. */
static const struct vb_verb *find_verb(char *name)
{
	static const char *const variants[] = { "_ex", "_iova", "_iova2" };
	char *last = strrchr(name, '_');

	for (size_t i = 0; last && i < vb_count_of(variants); i++)
		if (strcasecmp(last, variants[i]) == 0)
			*last = '\0';
	for (const struct vb_verb *verb = vb_verbs; verb->name; verb++)
		if (strcasecmp(verb->name, name) == 0)
			return verb;
	return NULL;
}

/* Verbs are written with underscores, so people write faults that way too. */
static bool names_kind(const char *text, const char *kind)
{
	while (*kind && (tolower((unsigned char)*text) == *kind || (*text == '_' && *kind == '-')))
		text++, kind++;
	return !*text && !*kind;
}

static const char *parse_what(struct vb_fail_rule *rule, char *text)
{
	for (size_t kind = VB_FAIL_SEND; kind < vb_count_of(kinds); kind++) {
		if (names_kind(text, kinds[kind])) {
			rule->kind = (enum vb_fail_kind)kind;
			return NULL;
		}
	}
	rule->kind = VB_FAIL_CALL;
	rule->verb = find_verb(text);
	return rule->verb ? NULL : "it names neither a fault nor a verb that can fail";
}

static const char *parse_where(struct vb_fail_rule *rule, const char *text,
			       const struct vb_config *config)
{
	if (rule->kind == VB_FAIL_MEMLOCK || (rule->verb && rule->verb->subject == VB_ON_NOTHING))
		return "it applies to the whole process, so takes no @";
	for (unsigned int i = 0; i < config->device_count; i++)
		if (strcmp(text, config->devices[i].name) == 0)
			rule->device = &config->devices[i];
	if (rule->device)
		return NULL;
	if (strncasecmp(text, "qp", 2) != 0 || !parse_count(&rule->qp, text + 2))
		return "what follows @ is neither a device's name nor qp1, qp2 and so on";
	if (rule->kind == VB_FAIL_PORT_DOWN || rule->kind == VB_FAIL_REMOVE ||
	    (rule->verb && rule->verb->subject != VB_ON_QP))
		return "it cannot be narrowed to a QP";
	return NULL;
}

static const char *parse_when(struct vb_fail_rule *rule, char *text)
{
	if (rule->kind == VB_FAIL_MEMLOCK)
		return "a limit always applies, so takes no colon";
	if (rule->kind >= VB_FAIL_PORT_DOWN) {
		rule->nth = 0;
		return parse_quantity(&rule->time, text, times) || parse_count(&rule->nth, text)
			       ? NULL
			       : "WHEN is a count from 1, or a whole number of us, ms or s";
	}
	const char *rest = vb_split(text, '+');

	rule->onwards = rest != NULL;
	return parse_count(&rule->nth, vb_trim(text)) && !(rest && *rest) ? NULL
									  : "N counts from 1";
}

static const char *parse_errno(struct vb_fail_rule *rule, const char *text)
{
	text += text[0] == '-' && isalpha((unsigned char)text[1]);
	/* The C library knows each number by one name only. */
	if (strcasecmp(text, "ENOTSUP") == 0)
		text = "EOPNOTSUPP";
	else if (strcasecmp(text, "EWOULDBLOCK") == 0)
		text = "EAGAIN";
	for (rule->value = 1; rule->value <= LARGEST_ERRNO; rule->value++) {
		const char *name = strerrorname_np((int)rule->value);

		if (name && strcasecmp(text, name) == 0)
			return NULL;
	}
	return parse_count(&rule->value, text) && rule->value <= LARGEST_ERRNO
		       ? NULL
		       : "it needs an errno, such as =ENOMEM";
}

static const char *parse_status(struct vb_fail_rule *rule, const char *text)
{
	for (rule->value = 1; rule->value <= IBV_WC_GENERAL_ERR; rule->value++) {
		const char *name = vb_status_name((enum ibv_wc_status)rule->value);

		if (strcasecmp(text, name) == 0 || strcasecmp(text, name + strlen("IBV_WC_")) == 0)
			return NULL;
	}
	return "it needs the name of an error in ibv_wc_status, such as =RETRY_EXC_ERR";
}

/* `text` is NULL if there was no equals sign. */
static const char *parse_value(struct vb_fail_rule *rule, const char *text)
{
	if (!text && rule->kind >= VB_FAIL_PORT_DOWN && rule->kind != VB_FAIL_LINK_DELAY)
		return NULL;
	text = text ? text : "";
	switch (rule->kind) {
	case VB_FAIL_CALL:
		return parse_errno(rule, text);
	case VB_FAIL_SEND:
	case VB_FAIL_RECEIVE:
		return parse_status(rule, text);
	case VB_FAIL_MEMLOCK:
		return parse_quantity(&rule->value, text, sizes)
			       ? NULL
			       : "it needs a whole number of bytes, K, M or G, such as =64K";
	case VB_FAIL_REMOVE:
		return "a device does not come back, so it takes no value";
	default:
		return parse_quantity(&rule->value, text, times) && rule->value
			       ? NULL
			       : "TIME is a whole number of us, ms or s above zero, such as =20ms";
	}
}

static const char *parse_rule(struct vb_fail_rule *rule, char *text, const struct vb_config *config)
{
	if ((size_t)snprintf(rule->text, sizeof(rule->text), "%s", text) >= sizeof(rule->text))
		return "it is too long";
	const char *value = vb_split(text, '=');
	char *when = vb_split(text, ':');
	const char *where = vb_split(text, '@');
	const char *fault = parse_what(rule, vb_trim(text));

	rule->nth = 1;
	if (!fault && where)
		fault = parse_where(rule, where, config);
	if (!fault && when)
		fault = parse_when(rule, when);
	return fault ? fault : parse_value(rule, value);
}

bool vb_fail_rules_parse(struct vb_fail_rules *rules, const struct vb_config *config, char *why,
			 size_t why_size)
{
	char copy[sizeof(config->fail)];

	*rules = (struct vb_fail_rules){ 0 };
	memcpy(copy, config->fail, sizeof(copy));
	for (char *text = copy, *rest; text && *text; text = rest) {
		if (rules->count == VB_FAIL_MAX_RULES) {
			(void)snprintf(why, why_size, "more than %d rules", VB_FAIL_MAX_RULES);
			return false;
		}
		struct vb_fail_rule *rule = &rules->list[rules->count++];

		rest = vb_split(text, ',');
		const char *fault = parse_rule(rule, vb_trim(text), config);

		if (fault) {
			(void)snprintf(why, why_size, "bad rule '%s': %s", rule->text, fault);
			return false;
		}
	}
	return true;
}
