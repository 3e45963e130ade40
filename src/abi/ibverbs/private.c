/*
 * The interface between libibverbs and its vendor libraries, in rdma-core 39 to 65. Programs such
 * as perftest link libmlx5 and libefa, which do not load unless all their imports exist. They own
 * none of our devices, so they only ever call the registration and logging functions.
 */
#include <stdbool.h>

#include "abi/unsupported.h"

bool verbs_allow_disassociate_destroy;

/* Callers pass arguments, which C's calling conventions let all these functions ignore. */
static void do_nothing(void)
{
}

#define DOES_NOTHING(name) void name(void) __attribute__((alias("do_nothing")))
#define GIVES_ERRNO(name) int name(void) __attribute__((alias("vb_unsupported_errno")))
#define GIVES_MINUS_ONE(name) int name(void) __attribute__((alias("vb_unsupported_minus_one")))
#define GIVES_NULL(name) void *name(void) __attribute__((alias("vb_unsupported_null")))

/* One for each IBVERBS_PRIVATE node of libibverbs.map, which leaves room for releases to come. */
#define DRIVER(release) DOES_NOTHING(verbs_register_driver_##release)
#define TEN_DRIVERS(tens)                                                                          \
	DRIVER(tens##0);                                                                           \
	DRIVER(tens##1);                                                                           \
	DRIVER(tens##2);                                                                           \
	DRIVER(tens##3);                                                                           \
	DRIVER(tens##4);                                                                           \
	DRIVER(tens##5);                                                                           \
	DRIVER(tens##6);                                                                           \
	DRIVER(tens##7);                                                                           \
	DRIVER(tens##8);                                                                           \
	DRIVER(tens##9)

DRIVER(34);
DRIVER(57);
DRIVER(59);
TEN_DRIVERS(6);
TEN_DRIVERS(7);
TEN_DRIVERS(8);
TEN_DRIVERS(9);

DOES_NOTHING(__verbs_log);
DOES_NOTHING(ibv_dmabuf_heap_destroy);
DOES_NOTHING(ibv_dmabuf_heap_free);
DOES_NOTHING(verbs_init_cq);
DOES_NOTHING(verbs_set_ops);
DOES_NOTHING(verbs_uninit_context);

GIVES_NULL(_verbs_init_and_alloc_context);
GIVES_NULL(ibv_dmabuf_heap_alloc);
GIVES_NULL(ibv_dmabuf_heap_cc_shared_init);
GIVES_NULL(verbs_open_device);

GIVES_MINUS_ONE(ibv_cmd_poll_cq);
GIVES_MINUS_ONE(ibv_read_ibdev_sysfs_file);

GIVES_ERRNO(__ioctl_final_num_attrs);
GIVES_ERRNO(execute_ioctl);
GIVES_ERRNO(ibv_cmd_advise_mr);
GIVES_ERRNO(ibv_cmd_alloc_dm);
GIVES_ERRNO(ibv_cmd_alloc_dmah);
GIVES_ERRNO(ibv_cmd_alloc_mw);
GIVES_ERRNO(ibv_cmd_alloc_pd);
GIVES_ERRNO(ibv_cmd_attach_mcast);
GIVES_ERRNO(ibv_cmd_close_xrcd);
GIVES_ERRNO(ibv_cmd_create_ah);
GIVES_ERRNO(ibv_cmd_create_comp_cntr);
GIVES_ERRNO(ibv_cmd_create_counters);
GIVES_ERRNO(ibv_cmd_create_cq);
GIVES_ERRNO(ibv_cmd_create_cq_ex);
GIVES_ERRNO(ibv_cmd_create_cq_ex2);
GIVES_ERRNO(ibv_cmd_create_flow);
GIVES_ERRNO(ibv_cmd_create_flow_action_esp);
GIVES_ERRNO(ibv_cmd_create_qp);
GIVES_ERRNO(ibv_cmd_create_qp_ex);
GIVES_ERRNO(ibv_cmd_create_qp_ex2);
GIVES_ERRNO(ibv_cmd_create_rwq_ind_table);
GIVES_ERRNO(ibv_cmd_create_srq);
GIVES_ERRNO(ibv_cmd_create_srq_ex);
GIVES_ERRNO(ibv_cmd_create_wq);
GIVES_ERRNO(ibv_cmd_dealloc_mw);
GIVES_ERRNO(ibv_cmd_dealloc_pd);
GIVES_ERRNO(ibv_cmd_dereg_mr);
GIVES_ERRNO(ibv_cmd_destroy_ah);
GIVES_ERRNO(ibv_cmd_destroy_comp_cntr);
GIVES_ERRNO(ibv_cmd_destroy_counters);
GIVES_ERRNO(ibv_cmd_destroy_cq);
GIVES_ERRNO(ibv_cmd_destroy_flow);
GIVES_ERRNO(ibv_cmd_destroy_flow_action);
GIVES_ERRNO(ibv_cmd_destroy_qp);
GIVES_ERRNO(ibv_cmd_destroy_rwq_ind_table);
GIVES_ERRNO(ibv_cmd_destroy_srq);
GIVES_ERRNO(ibv_cmd_destroy_wq);
GIVES_ERRNO(ibv_cmd_detach_mcast);
GIVES_ERRNO(ibv_cmd_export_dmabuf_fd);
GIVES_ERRNO(ibv_cmd_free_dm);
GIVES_ERRNO(ibv_cmd_free_dmah);
GIVES_ERRNO(ibv_cmd_get_context);
GIVES_ERRNO(ibv_cmd_inc_comp_cntr);
GIVES_ERRNO(ibv_cmd_inc_err_comp_cntr);
GIVES_ERRNO(ibv_cmd_modify_cq);
GIVES_ERRNO(ibv_cmd_modify_flow_action_esp);
GIVES_ERRNO(ibv_cmd_modify_qp);
GIVES_ERRNO(ibv_cmd_modify_qp_ex);
GIVES_ERRNO(ibv_cmd_modify_srq);
GIVES_ERRNO(ibv_cmd_modify_wq);
GIVES_ERRNO(ibv_cmd_open_qp);
GIVES_ERRNO(ibv_cmd_open_xrcd);
GIVES_ERRNO(ibv_cmd_post_recv);
GIVES_ERRNO(ibv_cmd_post_send);
GIVES_ERRNO(ibv_cmd_post_srq_recv);
GIVES_ERRNO(ibv_cmd_qp_attach_comp_cntr);
GIVES_ERRNO(ibv_cmd_query_comp_cntr_caps);
GIVES_ERRNO(ibv_cmd_query_context);
GIVES_ERRNO(ibv_cmd_query_device);
GIVES_ERRNO(ibv_cmd_query_device_any);
GIVES_ERRNO(ibv_cmd_query_mr);
GIVES_ERRNO(ibv_cmd_query_port);
GIVES_ERRNO(ibv_cmd_query_port_speed);
GIVES_ERRNO(ibv_cmd_query_qp);
GIVES_ERRNO(ibv_cmd_query_srq);
GIVES_ERRNO(ibv_cmd_read_comp_cntr);
GIVES_ERRNO(ibv_cmd_read_counters);
GIVES_ERRNO(ibv_cmd_read_err_comp_cntr);
GIVES_ERRNO(ibv_cmd_reg_dm_mr);
GIVES_ERRNO(ibv_cmd_reg_dmabuf_mr);
GIVES_ERRNO(ibv_cmd_reg_mr);
GIVES_ERRNO(ibv_cmd_reg_mr_ex);
GIVES_ERRNO(ibv_cmd_req_notify_cq);
GIVES_ERRNO(ibv_cmd_rereg_mr);
GIVES_ERRNO(ibv_cmd_resize_cq);
GIVES_ERRNO(ibv_cmd_set_comp_cntr);
GIVES_ERRNO(ibv_cmd_set_err_comp_cntr);
