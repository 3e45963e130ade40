#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "drivers/isal.h"
#include "wire/crc.h"
#include "wire/lrh.h"

/* The check values of the catalogue of CRC algorithms, with the text cut at every place. */
static void pieces_give_the_standard_check_values(void **state)
{
	static const char text[] = "123456789";

	assert_int_equal(vb_isal_load("test"), 0);
	for (size_t cut = 0; cut <= 9; cut++) {
		assert_int_equal(vb_crc32c(vb_crc32c(0, text, cut), text + cut, 9 - cut),
				 0xe3069283);
		assert_int_equal(vb_crc32(vb_crc32(0, text, cut), text + cut, 9 - cut), 0xcbf43926);
	}
}

/* The values are from a separate bitwise routine, which agrees with a capture from real cards. */
static void infiniband_packets_get_both_crcs(void **state)
{
	static const uint8_t crcs[][6] = { { 0x9b, 0x04, 0x64, 0xeb, 0xe9, 0x88 },
					   { 0xab, 0x02, 0xbf, 0xd0, 0xd7, 0xbb } };
	uint8_t packet[80];

	for (int is_global = 0; is_global < 2; is_global++) {
		for (size_t at = 0; at < sizeof(packet); at++)
			packet[at] = (uint8_t)at;
		packet[1] = is_global ? 3 : 2;
		packet[8] = 0x68;
		vb_lrh_seal(packet, sizeof(packet));
		assert_memory_equal(packet + 74, crcs[is_global], 6);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(pieces_give_the_standard_check_values),
		cmocka_unit_test(infiniband_packets_get_both_crcs),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
