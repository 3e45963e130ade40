/* Raw ConnectX queues, as a program that follows the rules sees them. */
#include "raw.h"

#define SIGNALED MLX4_WQE_CTRL_CQ_UPDATE
#define FLUSHED MLX4_CQE_SYNDROME_WR_FLUSH_ERR
#define GRH 40

static const struct shape {
	const char *name;
	uint32_t sges, max_inline;
	int shift;
	uint32_t slots, granted_sges;
} shapes[] = {
	{ "2 SGEs", 2, 0, 6, 64, 2 },
	{ "28 bytes inline", 1, 28, 6, 64, 2 },
	{ "3 SGEs", 3, 0, 7, 64, 6 },
	{ "14 SGEs", 14, 0, 8, 32, 14 },
	{ "89 bytes inline", 1, 89, 8, 32, 14 },
	{ "30 SGEs", 30, 0, 9, 32, 30 },
};

/* Entries of all sizes, with pointers, inline data or both, as far ahead as the rules allow. */
static void post_varied(struct raw *a, uint32_t most, size_t offset, uint32_t *length)
{
	uint32_t index = a->sends, count = 1 + index * 7 % most;
	struct entry entry = entry_begin(MLX4_OPCODE_SEND, SIGNALED);

	*length = count * 11;
	fill(a->end->buf + offset, *length, index);
	if (index % 3 == 0)
		entry_add_inline(&entry, a->end->buf + offset, *length);
	for (uint32_t i = 0; index % 3 && i < count; i++) {
		if (index % 3 == 1 && i % 2)
			entry_add_inline(&entry, a->end->buf + offset + i * 11, 11);
		else
			entry_add_pointer(&entry, a->end, offset + i * 11, 11);
	}
	raw_post(a, &entry);
}

static void laps(void **state)
{
	const struct shape *shape = *state;
	struct pair pair = pair_open_each(
		SETUP(.sges = shape->sges, .max_inline = shape->max_inline, .cq_size = 64),
		SETUP(.depth = 64, .cq_size = 64));
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	uint32_t depth = shape->slots - raw_headroom(&a), total = 5 * shape->slots,
		 lengths[64] = { 0 };
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	assert_int_equal(a.qp.sq.wqe_shift, shape->shift);
	assert_int_equal(a.qp.sq.wqe_cnt, shape->slots);
	assert_int_equal(be32toh(a.qp.doorbell_qpn), pair.a->qp->qp_num << 8);
	assert_ok(ibv_query_qp(pair.a->qp, &attr, IBV_QP_CAP, &init));
	assert_int_equal(init.cap.max_send_wr, depth);
	assert_int_equal(init.cap.max_send_sge, shape->granted_sges);

	for (uint32_t done = 0; done < total; done++) {
		while (a.sends < total && a.sends - done < depth) {
			raw_post_recv(&b, a.sends % 61 * KIB, KIB);
			post_varied(&a, shape->granted_sges, a.sends % 61 * KIB,
				    &lengths[a.sends % 64]);
		}
		struct mlx4_cqe cqe = raw_expect(&b.recv_cq, done, MLX4_RECV_OPCODE_SEND);

		assert_int_equal(be32toh(cqe.vlan_my_qpn), pair.b->qp->qp_num);
		assert_int_equal(be32toh(cqe.byte_cnt), lengths[done % 64]);
		assert_filled(pair.b->buf + done % 61 * KIB, lengths[done % 64], done);
		raw_expect_sent(&a, done, MLX4_OPCODE_SEND);
	}
}

static struct entry remote_entry(struct raw *raw, uint32_t opcode, uint32_t flags, size_t offset)
{
	struct entry entry = entry_begin(opcode, flags);

	entry_add_remote(&entry, (uintptr_t)raw->end->remote.mr.addr + offset,
			 raw->end->remote.mr.rkey);
	return entry;
}

static void one_completion_covers_a_write_a_no_op_and_a_read(void **state)
{
	struct pair pair = pair_open(SETUP(.signal_all = true));
	struct raw a = raw_open(pair.a);
	struct entry write = remote_entry(&a, MLX4_OPCODE_RDMA_WRITE, 0, 100);
	struct entry nothing = entry_begin(MLX4_OPCODE_NOP, 0);
	struct entry read = remote_entry(&a, MLX4_OPCODE_RDMA_READ, SIGNALED, 100);

	fill(pair.a->buf, 9000, 1);
	entry_add_pointer(&write, pair.a, 0, 0);
	entry_add_pointer(&write, pair.a, 0, 9000);
	entry_add_pointer(&read, pair.a, 10000, 9000);
	raw_post(&a, &write);
	raw_post(&a, &nothing);
	raw_post(&a, &read);
	assert_int_equal(be32toh(raw_expect_sent(&a, 2, MLX4_OPCODE_RDMA_READ).byte_cnt), 9000);
	assert_filled(pair.a->buf + 10000, 9000, 1);
}

static uint64_t run_atomic(struct raw *a, uint32_t opcode, uint64_t swap_add, uint64_t compare)
{
	struct entry entry = remote_entry(a, opcode, SIGNALED, 0);
	struct mlx4_wqe_atomic_seg *operands = entry_add(&entry, sizeof(*operands));

	*operands = (struct mlx4_wqe_atomic_seg){ htobe64(swap_add), htobe64(compare) };
	entry_add_pointer(&entry, a->end, 0, sizeof(uint64_t));
	raw_post(a, &entry);
	raw_expect_sent(a, a->sends - 1, opcode);
	return *(uint64_t *)(void *)a->end->buf;
}

static void atomics(void **state)
{
	require(ATOMICS);
	struct raw a = raw_open(pair_open(DEFAULTS).a);

	assert_int_equal(run_atomic(&a, MLX4_OPCODE_ATOMIC_FA, 5, 0), 0);
	assert_int_equal(run_atomic(&a, MLX4_OPCODE_ATOMIC_CS, 9, 5), 5);
	assert_int_equal(run_atomic(&a, MLX4_OPCODE_ATOMIC_FA, 0, 0), 9);
}

static void immediates(void **state)
{
	require(IMMEDIATES);
	struct pair pair = pair_open(DEFAULTS);
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	struct entry entries[] = { remote_entry(&a, MLX4_OPCODE_RDMA_WRITE_IMM, SIGNALED, 0),
				   entry_begin(MLX4_OPCODE_SEND_IMM, SIGNALED) };
	const uint8_t arrives[] = { MLX4_RECV_OPCODE_RDMA_WRITE_IMM, MLX4_RECV_OPCODE_SEND_IMM };

	for (uint32_t i = 0; i < COUNT(entries); i++) {
		entries[i].control.imm = htobe32(0x01020304 + i);
		raw_post_recv(&b, 0, 8);
		raw_post(&a, &entries[i]);
		raw_expect_sent(&a, i, entries[i].opcode);
		assert_int_equal(be32toh(raw_expect(&b.recv_cq, i, arrives[i]).immed_rss_invalid),
				 0x01020304 + i);
	}
}

static void free_window(void *mw)
{
	assert_ok(ibv_dealloc_mw(mw));
}

static void bind_window(struct raw *raw, const struct ibv_mr *mr, uint32_t key)
{
	struct entry entry = entry_begin(MLX4_OPCODE_BIND_MW, SIGNALED);
	struct mlx4_wqe_bind_seg *bind = entry_add(&entry, sizeof(*bind));

	*bind = (struct mlx4_wqe_bind_seg){
		.flags1 = htobe32(MLX4_WQE_MW_REMOTE_WRITE),
		.flags2 = htobe32(MLX4_WQE_BIND_TYPE_2 | MLX4_WQE_BIND_ZERO_BASED),
		.new_rkey = htobe32(key),
		.lkey = htobe32(mr->lkey),
		.addr = htobe64((uintptr_t)mr->addr + 64),
		.length = htobe64(64),
	};
	raw_post(raw, &entry);
	raw_expect_sent(raw, raw->sends - 1, MLX4_OPCODE_BIND_MW);
}

/* A type 2 window can be bound again only once it is invalidated. */
static void windows(void **state)
{
	struct pair pair = pair_open(DEFAULTS);
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	struct ibv_mr *mr =
		region(pair.b->pd, pair.b->buf, KIB, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	struct ibv_mw *mw = ibv_alloc_mw(pair.b->pd, IBV_MW_TYPE_2);
	uint32_t key = ibv_inc_rkey(mw->rkey);
	struct entry write = entry_begin(MLX4_OPCODE_RDMA_WRITE, 0);
	struct entry send = entry_begin(MLX4_OPCODE_SEND_INVAL, 0);
	struct entry local = entry_begin(MLX4_OPCODE_LOCAL_INVAL, 0);
	struct mlx4_wqe_local_inval_seg *target = entry_add(&local, sizeof(*target));

	defer(free_window, mw);
	bind_window(&b, mr, key);
	entry_add_remote(&write, 8, key);
	entry_add_inline(&write, "window", 6);
	send.control.imm = target->mem_key = htobe32(key);
	raw_post_recv(&b, 0, 8);
	raw_post(&a, &write);
	raw_post(&a, &send);
	assert_int_equal(raw_expect(&b.recv_cq, 0, MLX4_RECV_OPCODE_SEND_INVAL).immed_rss_invalid,
			 htobe32(key));
	assert_memory_equal(pair.b->buf + 72, "window", 6);
	bind_window(&b, mr, key);
	raw_post(&b, &local);
	bind_window(&b, mr, key);
}

static void datagrams(void **state)
{
	require(UNRELIABLE);
	struct pair pair = pair_open(SETUP(.type = IBV_QPT_UD, .sges = 4, .max_inline = 0));
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	struct ibv_ah_attr path = path_to(&pair.a->remote);

	assert_int_equal(a.qp.sq.wqe_shift, 7);
	fill(pair.a->buf, 100, 1);
	for (uint32_t port = PORT; port <= PORT + 1; port++) {
		struct entry entry = entry_begin(MLX4_OPCODE_SEND, SIGNALED);

		mlx4dv_set_dgram_seg(entry_add(&entry, sizeof(struct mlx4_wqe_datagram_seg)),
				     port << 24, path.is_global ? 0x80 : 0, path.dlid,
				     path.grh.sgid_index, 0, path.grh.hop_limit, 0,
				     path.grh.dgid.raw, pair.b->qp->qp_num, QKEY, 0,
				     (uint8_t[6]){ 0 });
		entry_add_pointer(&entry, pair.a, 0, 100);
		raw_post_recv(&b, 0, GRH + 100);
		raw_post(&a, &entry);
	}
	struct mlx4_cqe cqe = raw_expect(&b.recv_cq, 0, MLX4_RECV_OPCODE_SEND);

	assert_int_equal(be32toh(cqe.byte_cnt), GRH + 100);
	assert_int_equal(be32toh(cqe.g_mlpath_rqpn),
			 (uint32_t)path.is_global << 31 | pair.a->qp->qp_num);
	assert_filled(pair.b->buf + GRH, 100, 1);
	raw_expect_sent(&a, 0, MLX4_OPCODE_SEND);
	raw_expect_error(&a.send_cq, 1, MLX4_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

/* The slots go back on the list out of order, so the device must follow the links. */
static void shared_receives(void **state)
{
	struct pair pair = pair_open(SETUP(.srq = true, .depth = 3, .sges = 1));
	struct raw b = raw_open(pair.b);
	struct mlx4dv_srq srq;
	uint32_t posted = 0;

	assert_ok(mlx4dv_init_obj(&(struct mlx4dv_obj){ .srq = { pair.b->srq, &srq } },
				  MLX4DV_OBJ_SRQ));
	assert_int_equal(b.qp.rq.wqe_cnt, 0);
	assert_int_equal(srq.wqe_shift, 5);
	assert_int_equal(srq.tail, 3);

	struct {
		struct mlx4_wqe_srq_next_seg link;
		struct mlx4_wqe_data_seg data;
	} *slots = srq.buf.buf;

	for (int round = 0; round < 6; round++) {
		int used[2];

		for (int i = 0; i < 2; i++) {
			used[i] = srq.head;
			srq.head = be16toh(slots[used[i]].link.next_wqe_index);
			mlx4dv_set_data_seg(&slots[used[i]].data, 64, pair.b->mr->lkey,
					    (uintptr_t)pair.b->buf + used[i] * 64);
			publish(srq.db, ++posted);
			fill(pair.a->buf, 64, posted);
			post(pair.a, .op = IBV_WR_SEND, .length = 64);
			expect_ok(pair.a->send_cq, 0);
			raw_expect(&b.recv_cq, used[i], MLX4_RECV_OPCODE_SEND);
			assert_filled(pair.b->buf + used[i] * 64, 64, posted);
		}
		for (int i = 1; i >= 0; i--) {
			slots[srq.tail].link.next_wqe_index = htobe16(used[i]);
			srq.tail = used[i];
		}
	}
	assert_int_equal(
		ibv_modify_srq(pair.b->srq, &(struct ibv_srq_attr){ .max_wr = 9 }, IBV_SRQ_MAX_WR),
		EOPNOTSUPP);
}

/* No retry is allowed, and nothing gives the engine time to notice the record. */
static void a_receive_counts_as_soon_as_its_record_does(void **state)
{
	struct pair pair = pair_open(SETUP(.rnr_retry = 0));
	struct raw b = raw_open_qp(pair.b);

	for (uint32_t i = 0; i < 40; i++) {
		raw_post_recv(&b, 0, 8);
		post(pair.a, .op = IBV_WR_SEND, .length = 8);
		expect_ok(pair.a->send_cq, 0);
		expect_ok(pair.b->recv_cq, i);
	}
}

static void the_verbs_and_the_rings_take_turns(void **state)
{
	struct pair pair = pair_open(SETUP(.depth = 4, .sges = 14, .max_inline = 0));

	exchange(pair.a, pair.b);
	post_recv(pair.b, .length = 112);

	struct raw a = raw_open_qp(pair.a), b = raw_open(pair.b);
	struct entry entry = entry_gather(pair.a, 0, 14, 8);

	assert_int_equal(b.receives, 2);
	for (a.sends = 1; a.sends < 4 * a.qp.sq.wqe_cnt;) {
		uint32_t index = a.sends;

		fill(pair.a->buf, 112, index);
		if (index % 3) {
			raw_post(&a, &entry);
		} else {
			post(pair.a, .op = IBV_WR_SEND, .id = index, .length = 112);
			a.sends++;
		}
		expect_ok(pair.a->send_cq, index);
		raw_expect(&b.recv_cq, index, MLX4_RECV_OPCODE_SEND);
		assert_filled(pair.b->buf, 112, index);
		if (index % 5) {
			raw_post_recv(&b, 0, 112);
		} else {
			post_recv(pair.b, .length = 112);
			b.receives++;
		}
	}
	expect_none(pair.a->send_cq);
}

static const struct flaw {
	const char *name;
	uint32_t opcode;
	uint8_t size;
	uint32_t count; /* of the segment after the control segment, and of the one after that */
	uint8_t syndrome;
	const char *message;
} flaws[] = {
#define MALFORMED MLX4_CQE_SYNDROME_LOCAL_QP_OP_ERR
	{ "unknown opcode", 0x07, 2, 8, MALFORMED, "no such opcode" },
	{ "size of zero", MLX4_OPCODE_SEND, 0, 8, MALFORMED, "leaves out a segment" },
	{ "size above the slot", MLX4_OPCODE_SEND, 63, 8, MALFORMED, "above the slot" },
	{ "write without a target", MLX4_OPCODE_RDMA_WRITE, 1, 8, MALFORMED, "leaves out" },
	{ "count of zero", MLX4_OPCODE_SEND, 2, 0, MALFORMED, "count of 0" },
	{ "inline past the size", MLX4_OPCODE_SEND, 2, MLX4_INLINE_SEG | 13, MALFORMED, "past" },
	{ "inline across pieces", MLX4_OPCODE_SEND, 5, MLX4_INLINE_SEG | 45, MALFORMED, "crosses" },
	{ "inline read", MLX4_OPCODE_RDMA_READ, 3, MLX4_INLINE_SEG | 8, MALFORMED, "inline data" },
	{ "beyond its region", MLX4_OPCODE_SEND, 2, MIB, MLX4_CQE_SYNDROME_LOCAL_PROT_ERR, "lkey" },
};

static void malformed(void **state)
{
	const struct flaw *flaw = *state;
	struct pair pair = pair_open(DEFAULTS);
	struct raw a = raw_open(pair.a);
	struct entry good = entry_gather(pair.a, 0, 1, 8), bad = entry_gather(pair.a, 0, 4, 8);

	capture_messages();
	bad.opcode = flaw->opcode;
	bad.control.fence_size = flaw->size;
	publish(bad.bytes + SEGMENT, flaw->count);
	publish(bad.bytes + 2 * SEGMENT, flaw->count);
	post_recv(pair.b, .length = 8);
	post_recv(pair.b, .length = 8);
	raw_post(&a, &good);
	raw_post(&a, &bad);
	raw_post(&a, &good);
	raw_expect_sent(&a, 0, MLX4_OPCODE_SEND);
	raw_expect_error(&a.send_cq, 1, flaw->syndrome);
	raw_expect_error(&a.send_cq, 2, FLUSHED);
	assert_int_equal(count_messages(flaw->message), 1);
}

static void a_reset_starts_the_rings_afresh(void **state)
{
	struct pair pair = pair_unconnected(DEFAULTS);
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	struct entry entry = entry_gather(pair.a, 0, 1, 8);

	for (int life = 0; life < 2; life++) {
		bring_up(pair.b, IBV_QPS_RTS);
		bring_up(pair.a, IBV_QPS_RTS);
		a.sends = b.receives = 0;
		raw_post_recv(&b, 0, 8);
		raw_post(&a, &entry);
		raw_expect_sent(&a, 0, MLX4_OPCODE_SEND);
		raw_expect(&b.recv_cq, 0, MLX4_RECV_OPCODE_SEND);
		raw_post_recv(&b, 0, 8);
		move_to(pair.b, IBV_QPS_ERR);
		raw_post_recv(&b, 0, 8);
		raw_expect_error(&b.recv_cq, 1, FLUSHED);
		raw_expect_error(&b.recv_cq, 2, FLUSHED);
		move_to(pair.a, IBV_QPS_RESET);
		move_to(pair.b, IBV_QPS_RESET);
		assert_false(raw_is_ready(&a.send_cq));
	}
}

static void arm(struct raw_cq *cq, uint32_t command)
{
	uint32_t word = (cq->dv.arm_sn++ & 3U) << 28 | command;

	publish(cq->dv.arm_db, word | cq->consumed);
	*(volatile __be64 *)((char *)cq->dv.cq_uar + MLX4_CQ_DOORBELL) =
		htobe64((uint64_t)(word | cq->dv.cqn) << 32 | cq->consumed);
}

static void take_cq_event(struct end *end)
{
	struct ibv_cq *cq;
	void *context;

	assert_true(readable(end->channel->fd, DEADLINE_MS));
	assert_ok(ibv_get_cq_event(end->channel, &cq, &context));
	assert_ptr_equal(cq, end->recv_cq);
	ibv_ack_cq_events(cq, 1);
}

static void arming(void **state)
{
	struct pair pair = pair_open(DEFAULTS);
	struct raw a = raw_open(pair.a), b = raw_open(pair.b);
	struct entry plain = entry_begin(MLX4_OPCODE_SEND, 0);
	struct entry solicited = entry_begin(MLX4_OPCODE_SEND, MLX4_WQE_CTRL_SOLICIT);

	raw_post_recv(&b, 0, 8);
	raw_post_recv(&b, 0, 8);
	arm(&b.recv_cq, MLX4_CQ_DB_REQ_NOT_SOL);
	raw_post(&a, &plain);
	raw_expect(&b.recv_cq, 0, MLX4_RECV_OPCODE_SEND);
	assert_false(readable(pair.b->channel->fd, WATCH_MS));
	raw_post(&a, &solicited);
	take_cq_event(pair.b);
	/* That completion is not consumed, so it raises an event again. */
	arm(&b.recv_cq, MLX4_CQ_DB_REQ_NOT);
	take_cq_event(pair.b);
	raw_expect(&b.recv_cq, 1, MLX4_RECV_OPCODE_SEND);
	arm(&b.recv_cq, MLX4_CQ_DB_REQ_NOT);
	assert_false(readable(pair.b->channel->fd, WATCH_MS));
}

static void a_ring_that_is_not_consumed_overruns(void **state)
{
	struct pair pair = pair_open(SETUP(.cq_size = 3));
	struct raw a = raw_open(pair.a);
	struct entry entry = entry_begin(MLX4_OPCODE_NOP, SIGNALED);

	capture_messages();
	assert_int_equal(a.send_cq.dv.cqe_cnt, 4);
	assert_int_equal(ibv_resize_cq(pair.a->send_cq, 100), EOPNOTSUPP);
	for (int i = 0; i < 4; i++)
		raw_post(&a, &entry);
	expect_event(pair.a, IBV_EVENT_CQ_ERR, pair.a->send_cq);
}

static void what_is_not_offered_says_so(void **state)
{
	struct end *end = end_open(SETUP(.sges = 31));
	struct mlx4dv_context device = { .max_inl_recv_sz = 1 };
	struct mlx4dv_qp qp = { 0 };
	struct mlx4dv_obj objects = { .qp = { end->qp, &qp } };
	struct mlx4dv_qp_init_attr extra = { MLX4DV_QP_INIT_ATTR_MASK_INL_RECV, 64 };
	struct ibv_qp_init_attr_ex init = { .send_cq = end->send_cq,
					    .recv_cq = end->recv_cq,
					    .qp_type = IBV_QPT_RC,
					    .comp_mask = IBV_QP_INIT_ATTR_PD,
					    .pd = end->pd };

	capture_messages();
	assert_ok(mlx4dv_query_device(end->context, &device));
	assert_int_equal(device.max_inl_recv_sz, 0);
	assert_int_equal(mlx4dv_init_obj(&objects, MLX4DV_OBJ_RWQ), EOPNOTSUPP);
	assert_int_equal(mlx4dv_init_obj(&objects, MLX4DV_OBJ_QP), EOPNOTSUPP);
	assert_int_equal(count_messages("entries of 1024 bytes"), 1);
	assert_int_equal(mlx4dv_set_context_attr(end->context, MLX4DV_SET_CTX_ATTR_LOG_WQS_RANGE_SZ,
						 &(uint8_t){ 1 }),
			 EOPNOTSUPP);
	assert_null_errno(mlx4dv_create_qp(end->context, &init, &extra), EOPNOTSUPP);
	extra.comp_mask = MLX4DV_QP_INIT_ATTR_MASK_RESERVED;
	assert_null_errno(mlx4dv_create_qp(end->context, &init, &extra), EINVAL);
	extra.comp_mask = 0;
	destroy_qp(end);
	end->qp = mlx4dv_create_qp(end->context, &init, &extra);
	assert_non_null(end->qp);
	assert_int_equal(raw_open_qp(end).qp.sq.wqe_cnt, 64);
}

static void send_by_ring(struct end *end)
{
	struct raw raw = raw_open(end);
	struct entry entry = entry_gather(end, 0, 1, 8);

	raw_post_recv(&raw, 0, 8);
	meet(end->peer);
	raw_expect(&raw.recv_cq, 0, MLX4_RECV_OPCODE_SEND);
	raw_post(&raw, &entry);
	raw_expect_sent(&raw, 0, MLX4_OPCODE_SEND);
	meet(end->peer);
}

static void a_forked_child_has_rings_of_its_own(void **state)
{
	raw_open(end_open(DEFAULTS));

	struct end *end = peer_start(DEFAULTS, send_by_ring);

	fill(end->buf, 8, 1);
	post_recv(end, .offset = 8, .length = 8);
	meet(end->peer);
	post(end, .op = IBV_WR_SEND, .length = 8);
	expect_ok(end->send_cq, 0);
	expect_ok(end->recv_cq, 0);
	assert_filled(end->buf + 8, 8, 1);
	peer_finish(end->peer);
}

RUN_TESTS(TABLE(laps, shapes), TEST(one_completion_covers_a_write_a_no_op_and_a_read),
	  TEST(atomics), TEST(immediates), TEST(windows), TEST(datagrams), TEST(shared_receives),
	  TEST(a_receive_counts_as_soon_as_its_record_does),
	  TEST(the_verbs_and_the_rings_take_turns), TABLE(malformed, flaws),
	  TEST(a_reset_starts_the_rings_afresh), TEST(arming),
	  TEST(a_ring_that_is_not_consumed_overruns), TEST(what_is_not_offered_says_so),
	  TEST(a_forked_child_has_rings_of_its_own))
