#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "chaos/rule.h"

static struct vb_config config = { .devices = { { .name = "vb_ib0" }, { .name = "Second" } },
				   .device_count = 2 };
static struct vb_fail_rules rules;
static char why[VB_REASON_MAX];

static bool parse(const char *text)
{
	snprintf(config.fail, sizeof(config.fail), "%s", text);
	return vb_fail_rules_parse(&rules, &config, why, sizeof(why));
}

static void each_form_is_read_as_people_type_it(void **state)
{
	static const struct {
		const char *text;
		enum vb_fail_kind kind;
		uint64_t nth, time, value, qp;
		bool onwards;
	} rows[] = {
		{ "ibv_reg_mr=ENOMEM", VB_FAIL_CALL, 1, .value = ENOMEM },
		{ " IBV_REG_MR_IOVA2 : 3 + = enomem \r\n", VB_FAIL_CALL, 3, 0, ENOMEM, 0, true },
		{ "ibv_create_qp_ex:010=95,", VB_FAIL_CALL, 10, .value = EOPNOTSUPP },
		{ "ibv_post_send@QP2=ENOTSUP", VB_FAIL_CALL, 1, 0, EOPNOTSUPP, .qp = 2 },
		{ "send:7=retry_exc_err", VB_FAIL_SEND, 7, .value = IBV_WC_RETRY_EXC_ERR },
		{ "recv=IBV_WC_GENERAL_ERR", VB_FAIL_RECEIVE, 1, .value = IBV_WC_GENERAL_ERR },
		{ "port-down", VB_FAIL_PORT_DOWN, .nth = 1 },
		{ "Port_Down", VB_FAIL_PORT_DOWN, .nth = 1 },
		{ "rdma_join_multicast_ex=-EIO", VB_FAIL_CALL, 1, .value = EIO },
		{ "Port-Down:0s=2 S", VB_FAIL_PORT_DOWN, .value = 2000000000 },
		{ "link-cut:20ms", VB_FAIL_LINK_CUT, .time = 20000000 },
		{ "link-delay:5=300us", VB_FAIL_LINK_DELAY, 5, .value = 300000 },
		{ "remove:9", VB_FAIL_REMOVE, .nth = 9 },
		{ "memlock=0", VB_FAIL_MEMLOCK, .nth = 1 },
		{ "memlock=64k", VB_FAIL_MEMLOCK, 1, .value = 65536 },
		{ "memlock=8 GiB", VB_FAIL_MEMLOCK, 1, .value = UINT64_C(8) << 30 },
	};

	for (size_t i = 0; i < sizeof(rows) / sizeof(rows[0]); i++) {
		const struct vb_fail_rule *rule = rules.list;

		if (!parse(rows[i].text))
			fail_msg("%s", why);
		assert_int_equal(rules.count, 1);
		assert_int_equal(rule->kind, rows[i].kind);
		assert_int_equal(rule->nth, rows[i].nth);
		assert_int_equal(rule->time, rows[i].time);
		assert_int_equal(rule->value, rows[i].value);
		assert_int_equal(rule->qp, rows[i].qp);
		assert_int_equal(rule->onwards, rows[i].onwards);
	}
	assert_true(parse("remove@Second, rdma_connect=EIO"));
	assert_ptr_equal(rules.list[0].device, &config.devices[1]);
	assert_string_equal(rules.list[1].text, "rdma_connect=EIO");
	assert_string_equal(rules.list[1].verb->name, "rdma_connect");
}

static void a_malformed_rule_is_refused_with_its_reason(void **state)
{
	static const char *const rows[][2] = {
		{ "ibv_reg_mrr=ENOMEM", "neither a fault nor a verb" },
		{ "ibv_ack_cq_events=EIO", "neither a fault nor a verb" },
		{ "remove,,remove", "neither a fault nor a verb" },
		{ "ibv_reg_mr", "errno" },
		{ "ibv_reg_mr=0", "errno" },
		{ "ibv_reg_mr=-12", "errno" },
		{ "ibv_reg_mr=4096", "errno" },
		{ "ibv_reg_mr:0=EIO", "counts from 1" },
		{ "ibv_reg_mr:2+3=EIO", "counts from 1" },
		{ "ibv_reg_mr:5ms=EIO", "counts from 1" },
		{ "ibv_reg_mr:99999999999999999999999=EIO", "counts from 1" },
		{ "ibv_reg_mr@qp1=EIO", "narrowed" },
		{ "ibv_open_device@vb_ib0=EIO", "whole process" },
		{ "send=SUCCESS", "ibv_wc_status" },
		{ "send=ENOMEM", "ibv_wc_status" },
		{ "send@mlx5_0=GENERAL_ERR", "device's name" },
		{ "port-down:0", "WHEN" },
		{ "port-down:1.5s", "WHEN" },
		{ "port-down=5", "TIME" },
		{ "port-down=0s", "TIME" },
		{ "link-delay:3", "TIME" },
		{ "remove=1s", "no value" },
		{ "memlock:2=1M", "no colon" },
		{ "memlock=99999999999G", "bytes" },
	};

	for (size_t i = 0; i < sizeof(rows) / sizeof(rows[0]); i++)
		if (parse(rows[i][0]) || !strstr(why, rows[i][1]))
			fail_msg("%s gave \"%s\", not \"%s\"", rows[i][0], why, rows[i][1]);
}

static void limits_are_kept(void **state)
{
	char text[VB_FABRIC_MAX] = "", *end = text;

	for (int i = 0; i < VB_FAIL_MAX_RULES; i++)
		end = stpcpy(end, "remove,");
	assert_true(parse(text));
	stpcpy(end, "remove");
	assert_false(parse(text));
	memset(text, 'x', sizeof(text) - 1);
	assert_false(parse(text));
	assert_non_null(strstr(why, "too long"));
}

static void any_text_is_accepted_or_explained(void **state)
{
	static const char *const pieces[] = {
		"send", "port-down", "ibv_reg_mr", "_ex", "@",	"qp",  ":",	   "=",
		"+",	",",	     " ",	   "7",	  "ms", "EIO", "FATAL_ERR"
	};
	unsigned int seed = 1, accepted = 0;

	for (int round = 0; round < 20000; round++) {
		char text[128] = "", *end = text;

		for (int i = rand_r(&seed) % 7; i >= 0; i--)
			end = stpcpy(end,
				     pieces[rand_r(&seed) % (sizeof(pieces) / sizeof(*pieces))]);
		why[0] = '\0';
		if (parse(text))
			accepted++;
		else
			assert_non_null(strstr(why, "bad rule"));
	}
	assert_true(accepted > 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_form_is_read_as_people_type_it),
		cmocka_unit_test(a_malformed_rule_is_refused_with_its_reason),
		cmocka_unit_test(limits_are_kept),
		cmocka_unit_test(any_text_is_accepted_or_explained),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
