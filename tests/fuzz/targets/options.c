/* What users type: the values of options, the rules of --fail, and files of suppressions. */
#include "chaos/rule.h"
#include "cli/check/supervisor.h"
#include "fuzz.h"

#define TEXT_MAX (VB_FABRIC_MAX + 64)

static const char *const words[] = {
	"ib",
	"roce",
	"iwarp",
	"lo",
	"vb_ib0",
	"crc",
	"no-crc",
	"no-p2p",
	"on",
	"off",
	"0",
	"1",
	"20",
	"0x",
	"4294967295",
	"9007199254740992",
	"send",
	"recv",
	"memlock",
	"port-down",
	"link-cut",
	"link-delay",
	"remove",
	"ibv_reg_mr",
	"ibv_post_send",
	"_ex",
	"qp2",
	"ENOMEM",
	"LOC_PROT_ERR",
	"ms",
	"GiB",
	"*",
	"main",
	"/",
	"\xef\xbb\xbf",
	"\xc2\x9b",
	"",
};
static const char *const joints[] = { "", "=", ":", ",", "@", "+", " ", "\n", "\r\n", " #" };

/* Words that the parsers know, among any bytes. Returns the size. */
static size_t take_text(struct input *in, char text[TEXT_MAX])
{
	char *end = text;

	do {
		size_t room = text + TEXT_MAX - 64 - end;
		size_t size = take_chance(in, 8) ? take_below(in, 16) : 0;

		take_bytes(in, end, size);
		end += size;
		if (take_chance(in, 64)) {
			size = take_below(in, room + 1);
			end = (char *)memset(end, 'a', size) + size;
		}
		end = stpcpy(end, take_chance(in, 16) ? vb_rules[take_below(in, VB_RULES)].name
						      : take_from(in, words));
		if (take_chance(in, 3))
			break;
		end = stpcpy(end, take_from(in, joints));
	} while (in->size && end < text + TEXT_MAX - 128);
	return end - text;
}

static void check_printable(const char *text)
{
	char *copy = strdup(text);

	vb_make_printable(copy);
	check(*text && !strcmp(copy, text));
	free(copy);
}

#define ends(array) memchr(array, '\0', sizeof(array))

static void check_config(const struct vb_config *config)
{
	check(config->device_count <= VB_MAX_DEVICES);
	check(ends(config->fabric) && ends(config->fail) && ends(config->report));
	for (unsigned int i = 0; i < config->device_count; i++) {
		const struct vb_device_config *device = &config->devices[i];

		check(ends(device->name) && ends(device->interface));
		check_printable(device->name);
		for (unsigned int j = 0; j < i; j++)
			check(strcmp(device->name, config->devices[j].name) != 0);
	}
}

static void try_rules(const struct vb_config *config)
{
	static struct vb_fail_rules rules;
	char why[VB_REASON_MAX] = "";

	if (!vb_fail_rules_parse(&rules, config, why, sizeof(why))) {
		check(why[0]);
		return;
	}
	check(rules.count <= VB_FAIL_MAX_RULES);
	for (const struct vb_fail_rule *rule = rules.list; rule < rules.list + rules.count;
	     rule++) {
		check(ends(rule->text) && (rule->kind == VB_FAIL_CALL) == (rule->verb != NULL));
		check(rule->kind >= VB_FAIL_PORT_DOWN || rule->nth);
		check(rule->kind >= VB_FAIL_MEMLOCK || rule->value);
	}
}

static void try_options(struct input *in)
{
	static struct vb_config config;
	char text[TEXT_MAX], why[VB_REASON_MAX];
	size_t count = 0;

	check(vb_config_load(&config, why, sizeof(why)));
	while (vb_options[count].flag)
		count++;
	while (in->size) {
		const struct vb_option *option = &vb_options[take_below(in, MAX(count, 1))];
		char *value = exact_copy(text, take_text(in, text) + 1);
		bool accepted = vb_option_apply(option, &config, value, why, sizeof(why));

		free(value);
		goals_reached |= accepted ? GOAL_ACCEPTED : GOAL_REFUSED;
		if (!accepted) {
			check_printable(why);
			return;
		}
		check_config(&config);
		if (!strcmp(option->flag, "--fail"))
			try_rules(&config);
	}
}

static void try_suppressions(struct input *in)
{
	char text[TEXT_MAX];
	size_t size = take_text(in, text);
	char *copy = exact_copy(text, size + 1), *complaint = vb_suppressions_parse(copy, size);
	json_t *finding = json_pack("{ss ss s[{s[{ss ss si} {}]}]}", "rule", vb_rules[0].name,
				    "program", "/bin/server", "places", "frames", "function",
				    "main(int)", "file", "src/pool.c", "line", 20);

	check(finding && (!complaint || *complaint));
	vb_is_suppressed(finding);
	json_decref(finding);
	free(complaint);
	free(copy);
}

static void run(struct input *in)
{
	if (take_chance(in, 3))
		try_suppressions(in);
	else
		try_options(in);
}

FUZZ_TARGET("options", NULL, run, GOAL_ACCEPTED | GOAL_REFUSED);
