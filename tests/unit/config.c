#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "config/config.h"

static struct vb_config config;
static char why[VB_REASON_MAX];

static bool load(const char *variable, const char *value)
{
	for (const struct vb_option *option = vb_options; option->flag; option++)
		unsetenv(option->variable);
	setenv(variable, value, 1);
	return vb_config_load(&config, why, sizeof(why));
}

static void assert_refused(const char *variable, const char *value, const char *reason)
{
	if (load(variable, value))
		fail_msg("%s=%s was accepted", variable, value);
	if (!strstr(why, variable) || !strstr(why, reason))
		fail_msg("%s=%s gave \"%s\", not \"%s\"", variable, value, why, reason);
}

static const char *repeated(const char *text, size_t times)
{
	static char buffer[2 * VB_FABRIC_MAX];
	size_t length = strlen(text);

	for (size_t i = 0; i < times; i++)
		memcpy(buffer + i * length, text, length + 1);
	return buffer;
}

static void blank_variables_leave_the_defaults(void **state)
{
	for (const struct vb_option *option = vb_options; option->flag; option++) {
		assert_true(load(option->variable, " \r\n"));
		assert_int_equal(config.device_count, 1);
		assert_int_equal(config.devices[0].kind, VB_DEVICE_IB);
		assert_string_equal(config.devices[0].name, "vb_ib0");
		assert_string_equal(config.fabric, "default");
		assert_int_equal(config.verbosity, VB_ERRORS);
	}
}

static void devices_are_named_by_position_unless_told(void **state)
{
	assert_true(load("VERBENA_DEVICE", " IB , ib = Mlx5_0,Ib,\r\n"));
	assert_int_equal(config.device_count, 3);
	assert_string_equal(config.devices[0].name, "vb_ib0");
	assert_string_equal(config.devices[1].name, "Mlx5_0");
	assert_string_equal(config.devices[2].name, "vb_ib2");
}

static void bad_devices_are_refused(void **state)
{
	assert_refused("VERBENA_DEVICE", "ib,opa", "'opa'; the choices are: ib");
	assert_refused("VERBENA_DEVICE", "ib,,ib", "kind ''");
	assert_refused("VERBENA_DEVICE", "ib=", "bad name ''");
	assert_refused("VERBENA_DEVICE", "ib=../x", "bad name '../x'");
	assert_refused("VERBENA_DEVICE", "ib:eth0", "no network interface");
	assert_refused("VERBENA_DEVICE", "ib=vb_ib1,ib", "two devices are named 'vb_ib1'");
}

static void limits_are_exact(void **state)
{
	assert_true(load("VERBENA_DEVICE", repeated("ib,", VB_MAX_DEVICES)));
	assert_int_equal(config.device_count, VB_MAX_DEVICES);
	assert_refused("VERBENA_DEVICE", repeated("ib,", VB_MAX_DEVICES + 1), "more than 16");
	assert_true(load("VERBENA_FABRIC", repeated("n", VB_FABRIC_NAME_MAX - 1)));
	assert_refused("VERBENA_FABRIC", repeated("n", VB_FABRIC_NAME_MAX), "1 to 31");
	assert_true(load("VERBENA_FABRIC", repeated("/", VB_FABRIC_MAX - 1)));
	assert_refused("VERBENA_FABRIC", repeated("/", VB_FABRIC_MAX), "longer than 4095");
	assert_refused("VERBENA_FABRIC", repeated("a/", VB_FABRIC_MAX / 2 - 1), "longer than 4095");
}

static void ids_are_decimal_or_hexadecimal(void **state)
{
	assert_true(load("VERBENA_IDS", "0X02C9 : 04119"));
	assert_int_equal(config.vendor_id, 0x2c9);
	assert_int_equal(config.part_id, 4119);
	assert_refused("VERBENA_IDS", "713", "VENDOR:PART");
	assert_refused("VERBENA_IDS", "15b3:1", "bad vendor '15b3'");
	assert_refused("VERBENA_IDS", "0x1000000:1", "up to 0xffffff");
	assert_refused("VERBENA_IDS", "1:-1", "bad part '-1'");
	assert_refused("VERBENA_IDS", "1:0x", "bad part '0x'");
	assert_refused("VERBENA_IDS", "1:99999999999999999999999", "bad part");
}

static void a_fabric_is_a_name_or_an_absolute_path(void **state)
{
	assert_return_code(chdir("/dev"), 0);
	assert_true(load("VERBENA_FABRIC", "job-7\n"));
	assert_string_equal(config.fabric, "job-7");
	assert_true(load("VERBENA_FABRIC", "shm/a b"));
	assert_string_equal(config.fabric, "/dev/shm/a b");
	assert_true(load("VERBENA_FABRIC", "."));
	assert_string_equal(config.fabric, "/dev/.");
	assert_refused("VERBENA_FABRIC", "a b", "bad name 'a b'");
	assert_refused("VERBENA_FABRIC", "--quiet", "bad name '--quiet'");
}

static void switches_take_the_usual_words(void **state)
{
	assert_true(load("VERBENA_QUIET", "Yes"));
	assert_int_equal(config.verbosity, VB_QUIET);
	assert_true(load("VERBENA_DEBUG", "1"));
	assert_int_equal(config.verbosity, VB_DEBUG);
	assert_true(load("VERBENA_DEBUG", "OFF"));
	assert_int_equal(config.verbosity, VB_ERRORS);
	assert_refused("VERBENA_DEBUG", "2", "the choices are: 1, yes");
}

static void reasons_hold_no_control_characters(void **state)
{
	assert_refused("VERBENA_DEVICE", "a\033[2J\nb\xc2\x9b", "'a?[2J?b?\?'");
}

static void mpa_takes_a_list_of_words(void **state)
{
	assert_true(load("VERBENA_MPA", " No-P2P , CRC\r\n"));
	assert_true(config.client_sends_first && config.crc == VB_CRC_ALWAYS);
	assert_true(load("VERBENA_MPA", "crc,no-crc"));
	assert_true(!config.client_sends_first && config.crc == VB_CRC_IF_ASKED);
	assert_refused("VERBENA_MPA", "markers", "'markers'; the choices are: crc, no-crc, no-p2p");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(blank_variables_leave_the_defaults),
		cmocka_unit_test(devices_are_named_by_position_unless_told),
		cmocka_unit_test(bad_devices_are_refused),
		cmocka_unit_test(limits_are_exact),
		cmocka_unit_test(ids_are_decimal_or_hexadecimal),
		cmocka_unit_test(a_fabric_is_a_name_or_an_absolute_path),
		cmocka_unit_test(switches_take_the_usual_words),
		cmocka_unit_test(mpa_takes_a_list_of_words),
		cmocka_unit_test(reasons_hold_no_control_characters),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
