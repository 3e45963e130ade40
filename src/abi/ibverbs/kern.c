/* Conversions from the kernel's forms of some structures. The system's librdmacm imports them. */
#include "abi/ibverbs/undeclared.h"

#define COPY(member) (dst->member = src->member)

/* The two forms of a path record give their members the same names. */
#define COPY_PATH_RECORD()                                                                         \
	do {                                                                                       \
		memcpy(&dst->dgid, &src->dgid, sizeof(dst->dgid));                                 \
		memcpy(&dst->sgid, &src->sgid, sizeof(dst->sgid));                                 \
		COPY(dlid);                                                                        \
		COPY(slid);                                                                        \
		COPY(raw_traffic);                                                                 \
		COPY(flow_label);                                                                  \
		COPY(reversible);                                                                  \
		COPY(mtu);                                                                         \
		COPY(pkey);                                                                        \
		COPY(hop_limit);                                                                   \
		COPY(traffic_class);                                                               \
		COPY(numb_path);                                                                   \
		COPY(sl);                                                                          \
		COPY(mtu_selector);                                                                \
		COPY(rate_selector);                                                               \
		COPY(rate);                                                                        \
		COPY(packet_life_time_selector);                                                   \
		COPY(packet_life_time);                                                            \
		COPY(preference);                                                                  \
	} while (0)

void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *dst, struct ib_user_path_rec *src)
{
	COPY_PATH_RECORD();
}

void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *dst, struct ibv_sa_path_rec *src)
{
	COPY_PATH_RECORD();
}

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *dst, struct ib_uverbs_ah_attr *src)
{
	memcpy(&dst->grh.dgid, src->grh.dgid, sizeof(dst->grh.dgid));
	COPY(grh.flow_label);
	COPY(grh.sgid_index);
	COPY(grh.hop_limit);
	COPY(grh.traffic_class);
	COPY(dlid);
	COPY(sl);
	COPY(src_path_bits);
	COPY(static_rate);
	COPY(is_global);
	COPY(port_num);
}

/* As in rdma-core, qp_state is left as the caller set it. */
void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *dst, struct ib_uverbs_qp_attr *src)
{
	ibv_copy_ah_attr_from_kern(&dst->ah_attr, &src->ah_attr);
	ibv_copy_ah_attr_from_kern(&dst->alt_ah_attr, &src->alt_ah_attr);
	dst->cap = (struct ibv_qp_cap){
		.max_send_wr = src->max_send_wr,
		.max_recv_wr = src->max_recv_wr,
		.max_send_sge = src->max_send_sge,
		.max_recv_sge = src->max_recv_sge,
		.max_inline_data = src->max_inline_data,
	};
	COPY(cur_qp_state);
	COPY(path_mtu);
	COPY(path_mig_state);
	COPY(qkey);
	COPY(rq_psn);
	COPY(sq_psn);
	COPY(dest_qp_num);
	COPY(qp_access_flags);
	COPY(pkey_index);
	COPY(alt_pkey_index);
	COPY(en_sqd_async_notify);
	COPY(sq_draining);
	COPY(max_rd_atomic);
	COPY(max_dest_rd_atomic);
	COPY(min_rnr_timer);
	COPY(port_num);
	COPY(timeout);
	COPY(retry_cnt);
	COPY(rnr_retry);
	COPY(alt_port_num);
	COPY(alt_timeout);
}
