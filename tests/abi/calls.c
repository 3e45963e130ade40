/*
 * Reaches our libraries through dlopen, as NCCL does, and holds them against the real ones in the
 * folder that the first argument names.
 */
#include <dlfcn.h>
#include <limits.h>
#include <rdma/rsocket.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

#include "abi/ibverbs/undeclared.h"

/* The function of that name in a library, with its declared type. */
#define FROM(library, name) ((__typeof__(&(name)))find(library, #name))

static const char *real_folder;
static void *verbs, *cm, *real_verbs;

static void *find(void *library, const char *name)
{
	void *function = dlsym(library, name);

	if (!function)
		fail_msg("%s", dlerror());
	return function;
}

/* A path loads the real library even though ours has its soname. */
static void *open_real(const char *name)
{
	char path[PATH_MAX];
	void *library;

	snprintf(path, sizeof(path), "%s/%s", real_folder, name);
	if (access(path, F_OK))
		skip();
	library = dlopen(path, RTLD_NOW);
	if (!library)
		fail_msg("%s", dlerror());
	return library;
}

static struct ibv_context *open_device(void)
{
	struct ibv_device **devices = FROM(verbs, ibv_get_device_list)(NULL);
	struct ibv_context *context;

	assert_non_null(devices);
	context = FROM(verbs, ibv_open_device)(devices[0]);
	assert_non_null(context);
	FROM(verbs, ibv_free_device_list)(devices);
	return context;
}

static void assert_ours(const char *soname, const char *name, const char *version)
{
	void *library = dlopen(soname, RTLD_NOW);
	Dl_info found;

	assert_non_null(library);
	assert_true(dladdr(dlvsym(library, name, version), &found));
	assert_non_null(strstr(found.dli_fname, "/lib/verbena/"));
}

static void both_names_of_each_library_lead_to_ours(void **state)
{
	assert_ours("libibverbs.so", "ibv_get_device_list", "IBVERBS_1.1");
	assert_ours("libibverbs.so.1", "ibv_reg_mr_iova2", "IBVERBS_1.8");
	assert_ours("librdmacm.so", "rdma_create_id", "RDMACM_1.0");
	assert_ours("librdmacm.so.1", "rdma_establish", "RDMACM_1.2");
}

static void names_match_the_real_ones(void **state)
{
	static const char *const functions[] = { "ibv_node_type_str", "ibv_port_state_str",
						 "ibv_event_type_str", "ibv_wc_status_str" };

	for (size_t i = 0; i < sizeof(functions) / sizeof(functions[0]); i++) {
		const char *(*ours)(int) = find(verbs, functions[i]);
		const char *(*real)(int) = find(real_verbs, functions[i]);

		assert_ptr_not_equal(ours, real);
		/* An older library knows fewer values. */
		for (int value = 0; value < 64; value++)
			if (strcmp(real(value), "unknown") != 0)
				assert_string_equal(ours(value), real(value));
		assert_string_equal(ours(-1), "unknown");
		assert_string_equal(ours(64), "unknown");
	}
}

static void assert_same_rates(const char *from_code, const char *to_code)
{
	int (*ours)(int) = find(verbs, from_code);
	int (*real)(int) = find(real_verbs, from_code);
	int (*back)(int) = find(verbs, to_code);

	for (int code = 0; code < 64; code++) {
		if (real(code) == -1)
			continue;
		assert_int_equal(ours(code), real(code));
		assert_int_equal(back(real(code)), code);
	}
	assert_int_equal(ours(IBV_RATE_MAX), -1);
	assert_int_equal(back(-1), IBV_RATE_MAX);
}

static void rates_match_the_real_ones(void **state)
{
	assert_same_rates("ibv_rate_to_mult", "mult_to_ibv_rate");
	assert_same_rates("ibv_rate_to_mbps", "mbps_to_ibv_rate");
}

static void kernel_structures_convert_as_in_the_real_library(void **state)
{
	static const char *const functions[] = { "ibv_copy_qp_attr_from_kern",
						 "ibv_copy_path_rec_from_kern",
						 "ibv_copy_path_rec_to_kern" };
	_Alignas(8) unsigned char source[256];

	for (size_t i = 0; i < sizeof(source); i++)
		source[i] = i + 1;
	for (size_t i = 0; i < sizeof(functions) / sizeof(functions[0]); i++) {
		void (*ours)(void *, void *) = find(verbs, functions[i]);
		void (*real)(void *, void *) = find(real_verbs, functions[i]);
		uint64_t got[32] = { 0 }, expected[32] = { 0 };

		ours(got, source);
		real(expected, source);
		assert_memory_equal(got, expected, sizeof(got));
	}
}

static void a_sysfs_file_loses_its_newline(void **state)
{
	__typeof__(&ibv_read_sysfs_file) read_file = FROM(verbs, ibv_read_sysfs_file);
	char text[sizeof("Linux")];

	assert_int_equal(read_file("/proc/sys/kernel", "ostype", text, sizeof(text)), 5);
	assert_string_equal(text, "Linux");
	assert_int_equal(read_file("/proc/sys/kernel", "ostype", text, sizeof(text) - 1), -1);
	assert_int_equal(read_file("/proc/sys/kernel", "absent", text, sizeof(text)), -1);
}

static void probes_for_missing_features_give_eopnotsupp(void **state)
{
	assert_null(FROM(verbs, ibv_reg_dmabuf_mr)(NULL, 0, 0, 0, -1, 0));
	assert_int_equal(errno, EOPNOTSUPP);
	assert_int_equal(FROM(verbs, ibv_query_ece)(NULL, NULL), EOPNOTSUPP);
	assert_int_equal(FROM(cm, rsocket)(AF_INET, SOCK_DGRAM, 0), -1);
	assert_int_equal(errno, EOPNOTSUPP);
	assert_int_equal(FROM(verbs, ibv_fork_init)(), 0);
	assert_int_equal(FROM(verbs, ibv_is_fork_initialized)(), IBV_FORK_UNNEEDED);
}

static void rpoll_and_rselect_wait_on_ordinary_descriptors(void **state)
{
	struct pollfd readable = { .events = POLLIN };
	fd_set set;
	int ends[2];

	assert_return_code(pipe(ends), errno);
	readable.fd = ends[0];
	assert_int_equal(FROM(cm, rpoll)(&readable, 1, 0), 0);
	assert_int_equal(write(ends[1], "x", 1), 1);
	assert_int_equal(FROM(cm, rpoll)(&readable, 1, -1), 1);
	FD_ZERO(&set);
	FD_SET(ends[0], &set);
	assert_int_equal(FROM(cm, rselect)(ends[0] + 1, &set, NULL, NULL, NULL), 1);
	close(ends[0]);
	close(ends[1]);
}

static void a_device_buffer_registers_only_within_itself(void **state)
{
	__typeof__(&ibv_reg_buf_mr) reg = FROM(verbs, ibv_reg_buf_mr);
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = FROM(verbs, ibv_alloc_pd)(context);
	struct ibv_pd *other_pd = FROM(verbs, ibv_alloc_pd)(context);
	struct ibv_buf *buffer;
	char *start = FROM(verbs, ibv_alloc_buf)(pd, 100, &buffer);
	struct ibv_mr *mr = reg(pd, buffer, start + 10, 90, IBV_ACCESS_LOCAL_WRITE);

	assert_non_null(mr);
	assert_ptr_equal(mr->addr, start + 10);
	assert_int_equal(mr->length, 90);
	assert_null(reg(pd, buffer, start + 10, 91, 0));
	assert_null(reg(pd, buffer, start - 1, 1, 0));
	assert_null(reg(other_pd, buffer, start, 1, 0));
	assert_int_equal(errno, EINVAL);

	assert_int_equal(FROM(verbs, ibv_dereg_mr)(mr), 0);
	FROM(verbs, ibv_free_buf)(buffer);
	assert_int_equal(FROM(verbs, ibv_dealloc_pd)(other_pd), 0);
	assert_int_equal(FROM(verbs, ibv_dealloc_pd)(pd), 0);
	assert_int_equal(FROM(verbs, ibv_close_device)(context), 0);
}

/* Vendor libraries look behind struct ibv_device to see whether it is theirs. */
static void libmlx5_declines_our_device(void **state)
{
	void *mlx5 = open_real("libmlx5.so.1");
	bool (*is_supported)(struct ibv_device *) = find(mlx5, "mlx5dv_is_supported");
	int (*query)(struct ibv_context *, void *) = find(mlx5, "mlx5dv_query_device");
	struct ibv_context *context = open_device();
	uint64_t attributes[64] = { 0 };

	assert_false(is_supported(context->device));
	assert_int_equal(query(context, attributes), EOPNOTSUPP);
	assert_int_equal(FROM(verbs, ibv_close_device)(context), 0);
}

static void newer_queries_and_registration_work(void **state)
{
	struct ibv_context *context = open_device();
	struct ibv_pd *pd = FROM(verbs, ibv_alloc_pd)(context);
	uint64_t speed = 0;
	struct vb_mr_init_attr attr = { sizeof(speed), 0, VB_MR_HAS_ADDR, 0, &speed };

	assert_int_equal(FROM(verbs, ibv_query_port_speed)(context, 1, &speed), 0);
	assert_int_equal(speed, 1000);
	assert_int_equal(FROM(verbs, ibv_query_port_speed)(context, 2, &speed), EINVAL);
	assert_ptr_equal(FROM(verbs, ibv_reg_mr_ex)(pd, (void *)&attr)->addr, &speed);
	assert_int_equal(FROM(verbs, ibv_close_device)(context), 0);
}

static void libefa_declines_our_device(void **state)
{
	void *efa = open_real("libefa.so.1");
	int (*query)(struct ibv_context *, void *, uint32_t) = find(efa, "efadv_query_device");
	struct ibv_context *context = open_device();
	uint64_t attributes[64] = { 0 };

	assert_int_equal(query(context, attributes, sizeof(attributes)), EOPNOTSUPP);
	assert_int_equal(FROM(verbs, ibv_close_device)(context), 0);
}

static int open_libraries(void **state)
{
	verbs = dlopen("libibverbs.so.1", RTLD_NOW);
	cm = dlopen("librdmacm.so.1", RTLD_NOW);
	real_verbs = open_real("libibverbs.so.1");
	return verbs && cm ? 0 : -1;
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(both_names_of_each_library_lead_to_ours),
		cmocka_unit_test(names_match_the_real_ones),
		cmocka_unit_test(rates_match_the_real_ones),
		cmocka_unit_test(kernel_structures_convert_as_in_the_real_library),
		cmocka_unit_test(a_sysfs_file_loses_its_newline),
		cmocka_unit_test(probes_for_missing_features_give_eopnotsupp),
		cmocka_unit_test(rpoll_and_rselect_wait_on_ordinary_descriptors),
		cmocka_unit_test(a_device_buffer_registers_only_within_itself),
		cmocka_unit_test(libmlx5_declines_our_device),
		cmocka_unit_test(libefa_declines_our_device),
		cmocka_unit_test(newer_queries_and_registration_work),
	};

	real_folder = argv[1];
	return cmocka_run_group_tests(tests, open_libraries, NULL);
}
