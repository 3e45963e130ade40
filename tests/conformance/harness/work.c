/* Work requests, completions and data patterns. */
#include <endian.h>
#include <inttypes.h>

#include "harness.h"

bool is_atomic(enum ibv_wr_opcode op)
{
	return op == IBV_WR_ATOMIC_CMP_AND_SWP || op == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

bool takes_receive(enum ibv_wr_opcode op)
{
	return op == IBV_WR_SEND || op == IBV_WR_SEND_WITH_IMM || op == IBV_WR_RDMA_WRITE_WITH_IMM;
}

struct ibv_sge sge_of(const struct ibv_mr *mr, size_t offset, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)mr->addr + offset, length, mr->lkey };
}

static struct ibv_sge local_sge(const struct end *end, const struct work *work)
{
	return sge_of(work->local ? work->local : end->mr, work->offset, work->length);
}

void prepare(struct request *request, const struct end *end, const struct work *work)
{
	const struct ibv_mr *remote = work->remote ? work->remote : &end->remote.mr;
	uint64_t remote_addr = (uintptr_t)remote->addr + work->remote_offset;
	struct ibv_send_wr *wr = &request->wr;

	request->sge = local_sge(end, work);
	*wr = (struct ibv_send_wr){
		.wr_id = work->id,
		.sg_list = &request->sge,
		.num_sge = work->length != 0,
		.opcode = work->op,
		.send_flags = work->flags | (work->unsignaled ? 0 : IBV_SEND_SIGNALED),
		.imm_data = work->invalidate ? work->invalidate : htobe32(work->imm),
	};
	wr->qp_type.xrc.remote_srqn = work->srqn;
	if (work->ah) {
		wr->wr.ud.ah = work->ah;
		wr->wr.ud.remote_qpn = end->remote.qpn;
		wr->wr.ud.remote_qkey = work->qkey ? work->qkey : QKEY;
	} else if (is_atomic(work->op)) {
		wr->wr.atomic.remote_addr = remote_addr;
		wr->wr.atomic.rkey = remote->rkey;
		wr->wr.atomic.compare_add = work->compare_add;
		wr->wr.atomic.swap = work->swap;
	} else {
		wr->wr.rdma.remote_addr = remote_addr;
		wr->wr.rdma.rkey = remote->rkey;
	}
}

int post_request(struct end *end, struct request *request)
{
	struct ibv_send_wr *bad = NULL;
	int error = ibv_post_send(end->qp, &request->wr, &bad);

	if (error)
		assert_ptr_equal(bad, &request->wr);
	return error;
}

int post_work(struct end *end, const struct work *work)
{
	struct request request;

	prepare(&request, end, work);
	return post_request(end, &request);
}

void post_list(struct end *end, const struct work *work, size_t count)
{
	struct request requests[64];

	assert_in_range(count, 1, COUNT(requests));
	for (size_t i = 0; i < count; i++) {
		prepare(&requests[i], end, &work[i]);
		if (i)
			requests[i - 1].wr.next = &requests[i].wr;
	}
	assert_ok(post_request(end, requests));
}

int post_recv_work(struct end *end, const struct work *work)
{
	struct ibv_sge sge = local_sge(end, work);
	struct ibv_recv_wr wr = { .wr_id = work->id, .sg_list = &sge, .num_sge = sge.length != 0 };
	struct ibv_recv_wr *bad = NULL;
	int error = end->srq ? ibv_post_srq_recv(end->srq, &wr, &bad)
			     : ibv_post_recv(end->qp, &wr, &bad);

	if (error)
		assert_ptr_equal(bad, &wr);
	return error;
}

static int poll_for(struct ibv_cq *cq, struct ibv_wc *wc, int ms)
{
	struct wait wait = wait_begin(ms);
	int count;

	do
		count = ibv_poll_cq(cq, 1, wc);
	while (count == 0 && wait_more(&wait));
	return count;
}

struct ibv_wc expect_at(struct ibv_cq *cq, uint64_t id, enum ibv_wc_status status, const char *file,
			int line)
{
	struct ibv_wc wc = { 0 };
	int count = poll_for(cq, &wc, DEADLINE_MS);
	char got[128], why[256];

	if (count == 1 && wc.wr_id == id && wc.status == status)
		return wc;
	if (count == 1)
		snprintf(got, sizeof(got), "%" PRIu64 " (%s)", wc.wr_id,
			 ibv_wc_status_str(wc.status));
	else
		snprintf(got, sizeof(got), "%s", count ? "a failed poll" : "nothing");
	snprintf(why, sizeof(why), "expected completion %" PRIu64 " (%s), got %s", id,
		 ibv_wc_status_str(status), got);
	_assert_true(false, why, file, line);
	return wc;
}

struct ibv_wc next_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	assert_int_equal(poll_for(cq, &wc, DEADLINE_MS), 1);
	return wc;
}

void expect_refused(struct pair pair, enum ibv_wc_status status)
{
	if (has(ACKS))
		expect(pair.a->send_cq, 0, status);
	await(qp_state(pair.b) == IBV_QPS_ERR);
}

bool stays_empty(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	return poll_for(cq, &wc, WATCH_MS) == 0;
}

void exchange(struct end *from, struct end *to)
{
	const unsigned int length = 61, id = 0xec;

	fill(from->buf, length, id);
	memset(to->buf, 0, length);
	post_recv(to, .id = id, .length = length);
	post(from, .op = IBV_WR_SEND, .id = id, .length = length);
	assert_int_equal(expect_ok(to->recv_cq, id).byte_len, length);
	expect_ok(from->send_cq, id);
	assert_filled(to->buf, length, id);
}

void write_and_read_back(struct end *end)
{
	const unsigned int length = 64, id = 0xbac;

	fill(end->buf, length, id);
	memset(end->buf + length, 0, length);
	post(end, .op = IBV_WR_RDMA_WRITE, .id = id, .length = length);
	expect_ok(end->send_cq, id);
	post(end, .op = IBV_WR_RDMA_READ, .id = id, .offset = length, .length = length);
	expect_ok(end->send_cq, id);
	assert_filled(end->buf + length, length, id);
}

DEVICE_MEMORY static uint8_t pattern(size_t position, unsigned int seed)
{
	uint64_t mixed = (position + ((uint64_t)seed << 32)) * 0x9e3779b97f4a7c15;

	return (mixed >> 56 ^ mixed >> 37) | 1;
}

DEVICE_MEMORY void fill(void *data, size_t length, unsigned int seed)
{
	for (size_t i = 0; i < length; i++)
		((uint8_t *)data)[i] = pattern(i, seed);
}

DEVICE_MEMORY size_t filled_prefix(const void *data, size_t length, unsigned int seed)
{
	size_t i = 0;

	while (i < length && ((const uint8_t *)data)[i] == pattern(i, seed))
		i++;
	return i;
}

DEVICE_MEMORY size_t zero_prefix(const void *data, size_t length)
{
	size_t i = 0;

	while (i < length && !((const uint8_t *)data)[i])
		i++;
	return i;
}
