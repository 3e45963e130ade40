#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "drivers/isal.h"
#include "wire/crc.h"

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

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(pieces_give_the_standard_check_values),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
