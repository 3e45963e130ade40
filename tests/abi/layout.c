/*
 * Prints the layout of the structures that we share with programs. One build serves programs
 * compiled against other headers only as long as this prints the same under each of them.
 */
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>

/* Newer headers may add members after `last`; the caller passes a size or a mask. */
#define GROWS(type, last) printf(#type "." #last " at %zu\n", offsetof(struct type, last))
#define FIXED(type, last) (GROWS(type, last), printf(#type " takes %zu\n", sizeof(struct type)))
/* This one grows at its start, and is found from its last member. */
#define OPERATION(member)                                                                          \
	printf("verbs_context." #member " at -%zu\n",                                              \
	       offsetof(struct verbs_context, context) - offsetof(struct verbs_context, member))

int main(void)
{
	FIXED(ibv_device, ibdev_path);
	FIXED(ibv_context, abi_compat);
	FIXED(ibv_context_ops, post_recv);
	FIXED(ibv_device_attr, phys_port_cnt);
	FIXED(ibv_gid_entry, ndev_ifindex);
	FIXED(ibv_async_event, event_type);
	FIXED(ibv_pd, handle);
	FIXED(ibv_mr, rkey);
	FIXED(ibv_comp_channel, refcnt);
	FIXED(ibv_cq, async_events_completed);
	FIXED(ibv_wc, dlid_path_bits);
	FIXED(ibv_qp, events_completed);
	FIXED(ibv_qp_init_attr, sq_sig_all);
	FIXED(ibv_qp_attr, rate_limit);
	FIXED(ibv_ah, handle);
	FIXED(ibv_ah_attr, port_num);
	FIXED(ibv_srq, events_completed);
	FIXED(ibv_srq_init_attr, attr);
	FIXED(ibv_sge, lkey);
	FIXED(ibv_send_wr, bind_mw);
	FIXED(ibv_recv_wr, num_sge);
	FIXED(rdma_event_channel, fd);
	FIXED(rdma_cm_id, qp_type);
	FIXED(rdma_cm_event, param);
	FIXED(rdma_conn_param, qp_num);
	FIXED(rdma_route, num_paths);
	FIXED(rdma_addrinfo, ai_next);

	GROWS(ibv_port_attr, port_cap_flags2);
	GROWS(ibv_device_attr_ex, phys_port_cnt_ex);
	GROWS(ibv_qp_init_attr_ex, send_ops_flags);
	GROWS(ibv_qp_ex, wr_abort);
	GROWS(ibv_cq_ex, read_tm_info);

	OPERATION(sz);
	OPERATION(create_qp_ex);
	OPERATION(query_device_ex);
	OPERATION(create_cq_ex);
	OPERATION(query_port);
	return 0;
}
