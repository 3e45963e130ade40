/* The calls that a rule can fail, by the names under which observers hear of them. */
#include <string.h>

#include "chaos/rule.h"

const struct vb_verb vb_verbs[] = {
	/* The busiest come first. */
	{ "ibv_poll_cq", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_post_send", VB_ON_QP, .outlives_device = true },
	{ "ibv_post_recv", VB_ON_QP, .outlives_device = true },
	{ "ibv_post_srq_recv", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_start_poll", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_next_poll", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_wr_complete", VB_ON_QP, .outlives_device = true },
	{ "ibv_req_notify_cq", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_get_cq_event", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_get_async_event", VB_ON_CONTEXT, .outlives_device = true },

	{ "ibv_get_device_list", .subject = VB_ON_NOTHING },
	{ "ibv_open_device", .subject = VB_ON_NOTHING },
	{ "ibv_query_device", .subject = VB_ON_CONTEXT },
	{ "ibv_query_port", .subject = VB_ON_CONTEXT },
	{ "ibv_query_gid", .subject = VB_ON_CONTEXT },
	{ "ibv_alloc_pd", .subject = VB_ON_CONTEXT },
	{ "ibv_alloc_td", .subject = VB_ON_CONTEXT },
	{ "ibv_alloc_parent_domain", .subject = VB_ON_CONTEXT },
	{ "ibv_create_comp_channel", .subject = VB_ON_CONTEXT },
	{ "ibv_create_cq", .subject = VB_ON_CONTEXT },
	{ "ibv_create_qp", .subject = VB_ON_CONTEXT },
	{ "ibv_init_ah_from_wc", .subject = VB_ON_CONTEXT },
	{ "ibv_open_xrcd", .subject = VB_ON_CONTEXT },
	{ "ibv_open_qp", .subject = VB_ON_CONTEXT },
	{ "ibv_reg_mr", .subject = VB_ON_OBJECT },
	{ "ibv_rereg_mr", .subject = VB_ON_OBJECT },
	{ "ibv_advise_mr", .subject = VB_ON_OBJECT },
	{ "ibv_alloc_mw", .subject = VB_ON_OBJECT },
	{ "ibv_reg_dm_mr", .subject = VB_ON_OBJECT },
	{ "ibv_alloc_dm", .subject = VB_ON_CONTEXT },
	{ "ibv_create_ah", .subject = VB_ON_OBJECT },
	{ "ibv_create_srq", .subject = VB_ON_OBJECT },
	{ "ibv_modify_srq", .subject = VB_ON_OBJECT },
	{ "ibv_query_srq", .subject = VB_ON_OBJECT },
	{ "ibv_resize_cq", .subject = VB_ON_OBJECT },
	{ "ibv_modify_qp", .subject = VB_ON_QP },
	{ "ibv_query_qp", .subject = VB_ON_QP },
	{ "ibv_attach_mcast", .subject = VB_ON_QP },

	{ "ibv_detach_mcast", VB_ON_QP, .outlives_device = true },
	{ "ibv_destroy_qp", VB_ON_QP, .outlives_device = true },
	{ "ibv_destroy_srq", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_destroy_ah", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_destroy_cq", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_destroy_comp_channel", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_dereg_mr", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_dealloc_mw", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_free_dm", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_dealloc_td", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_dealloc_pd", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_close_xrcd", VB_ON_OBJECT, .outlives_device = true },
	{ "ibv_close_device", VB_ON_CONTEXT, .outlives_device = true },

	{ "rdma_create_event_channel", .subject = VB_ON_NOTHING },
	{ "rdma_get_cm_event", .subject = VB_ON_NOTHING },
	{ "rdma_create_id", .subject = VB_ON_NOTHING },
	{ "rdma_set_option", .subject = VB_ON_CM_ID },
	{ "rdma_bind_addr", .subject = VB_ON_CM_ID },
	{ "rdma_listen", .subject = VB_ON_CM_ID },
	{ "rdma_get_request", .subject = VB_ON_CM_ID },
	{ "rdma_resolve_addr", .subject = VB_ON_CM_ID },
	{ "rdma_resolve_route", VB_ON_CM_ID, .needs_link = true },
	{ "rdma_create_qp", .subject = VB_ON_CM_ID },
	{ "rdma_create_srq", .subject = VB_ON_CM_ID },
	{ "rdma_init_qp_attr", .subject = VB_ON_CM_ID },
	{ "rdma_connect", VB_ON_CM_ID, .needs_link = true },
	{ "rdma_accept", VB_ON_CM_ID, .needs_link = true },
	{ "rdma_reject", .subject = VB_ON_CM_ID },
	{ "rdma_establish", .subject = VB_ON_CM_ID },
	{ "rdma_notify", .subject = VB_ON_CM_ID },
	{ "rdma_join_multicast", .subject = VB_ON_CM_ID },
	{ "rdma_leave_multicast", VB_ON_CM_ID, .outlives_device = true },
	{ "rdma_disconnect", VB_ON_CM_ID, .outlives_device = true },
	{ "rdma_migrate_id", VB_ON_CM_ID, .outlives_device = true },
	{ "rdma_destroy_id", VB_ON_CM_ID, .outlives_device = true },
	{ 0 },
};

const struct vb_verb *vb_verb_find(const char *name)
{
	for (const struct vb_verb *verb = vb_verbs; verb->name; verb++)
		if (strcmp(verb->name, name) == 0)
			return verb;
	return NULL;
}
