/* What the supervisor has to say about --fail: the rules that fired in no descendant. */
#include <string.h>

#include "chaos/rule.h"
#include "cli/check/supervisor.h"

static struct vb_fail_rules rules;
static bool fired[VB_FAIL_MAX_RULES];

void vb_faults_expect(const struct vb_config *config)
{
	char why[VB_REASON_MAX];

	if (!vb_fail_rules_parse(&rules, config, why, sizeof(why)))
		vb_die(VB_EXIT_USAGE, "--fail: %s", why);
}

void vb_faults_receive(const char *rule)
{
	for (unsigned int i = 0; i < rules.count; i++)
		fired[i] |= strcmp(rules.list[i].text, rule) == 0;
}

void vb_faults_conclude(void)
{
	for (unsigned int i = 0; i < rules.count; i++) {
		vb_make_printable(rules.list[i].text);
		if (!fired[i])
			fprintf(stderr, "verbena: --fail %s never fired\n", rules.list[i].text);
	}
}
