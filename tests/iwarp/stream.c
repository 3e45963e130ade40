/* Good traffic with a peer that is not Verbena: any split, any segments, and RFC 7306's masks. */
#include <sys/param.h>

#include "mock.h"

#define SLOT (70 * KIB)
#define MESSAGES 6

static unsigned int seed;

static size_t below(size_t limit)
{
	return rand_r(&seed) % limit;
}

/* A message on its way out, in segments of random sizes. */
struct message {
	struct vb_segment segment;
	uint8_t *data;
	size_t left;
};

static bool add_segment(struct mock *mock, struct message *message, size_t longest)
{
	struct vb_segment *segment = &message->segment;
	size_t wanted = below(8) ? below(longest + 1) : longest;

	if (segment->last)
		return false;
	segment->payload = message->data;
	segment->size = MIN(message->left, wanted);
	segment->last = segment->size == message->left && below(4);
	mock_add(mock, *segment);
	segment->offset += segment->size;
	message->data += segment->size;
	message->left -= segment->size;
	return true;
}

/* Asking for the state makes Verbena take in each piece before the next is written. */
static void flush_in_pieces(struct mock *mock, size_t longest)
{
	for (size_t at = 0, size; at < mock->size; at += size) {
		size = 1 + below(below(2) ? longest : MIN(longest, 8));
		size = MIN(size, mock->size - at);
		mock_write(mock, mock->output + at, size);
		assert_int_equal(qp_state(mock->end), IBV_QPS_RTS);
	}
	mock->size = 0;
}

static const struct split {
	const char *name;
	bool crc;
	size_t length, segment, piece; /* the longest of each */
} splits[] = {
	{ "byte by byte", false, 100, 40, 1 },
	{ "byte by byte, CRC", true, 100, 40, 1 },
	{ "small pieces", true, 3000, 1400, 100 },
	{ "many frames a piece", false, 30000, 100, 20000 },
	{ "longest frames", false, SLOT, UINT16_MAX - VB_UNTAGGED_HEADER, 100000 },
	{ "longest frames, CRC", true, SLOT, UINT16_MAX - VB_UNTAGGED_HEADER, 9000 },
};

/* A tagged and an untagged message may interleave. */
static void any_split_gives_the_same_messages(void **state)
{
	const struct split *row = *state;
	struct mock *mock = mock_connect(row->crc, SETUP(.size = 2 * SLOT));
	struct end *end = mock->end;
	uint8_t *data = pages(SLOT);

	seed = row - splits;
	for (int id = 0; id < 2 * MESSAGES; id++) {
		size_t length = id % 3 ? below(row->length + 1) : row->length;
		struct message send = { { VB_RDMAP_SEND }, data, length };
		struct message tagged = { { id % 2 ? VB_RDMAP_WRITE : VB_RDMAP_READ_RESPONSE,
					    .stag = end->mr->rkey, (uintptr_t)end->buf + SLOT },
					  data,
					  length };

		memset(end->buf, 0, 2 * SLOT);
		fill(data, length, id);
		post_recv(end, .id = id, .length = length);
		if (id % 2 == 0) {
			post(end, .op = IBV_WR_RDMA_READ, .id = id, .offset = SLOT,
			     .length = length);
			assert_int_equal(vb_read_request_get(mock_read(mock).payload).size, length);
		}
		while (add_segment(mock, &tagged, row->segment))
			if (send.left > row->segment)
				add_segment(mock, &send, row->segment);
		while (add_segment(mock, &send, row->segment))
			;
		flush_in_pieces(mock, row->piece);

		assert_int_equal(expect_ok(end->recv_cq, id).byte_len, length);
		if (id % 2 == 0)
			expect_ok(end->send_cq, id);
		for (size_t at = 0; at < 2 * SLOT; at += SLOT) {
			assert_filled(end->buf + at, length, id);
			assert_zero(end->buf + at + length, SLOT - length);
		}
	}
}

/* Reads one whole message, whose segments must be consecutive and alone. */
static struct vb_segment read_message(struct mock *mock, uint8_t *to, size_t *length)
{
	struct vb_segment first = mock_read(mock), segment = first;

	for (*length = 0;; segment = mock_read(mock)) {
		assert_int_equal(segment.opcode, first.opcode);
		assert_int_equal(segment.offset, first.offset + *length);
		memcpy(to + *length, segment.payload, segment.size);
		*length += segment.size;
		if (segment.last)
			return first;
	}
}

static const struct checking {
	const char *name;
	bool crc;
} checkings[] = { { "no CRC", false }, { "CRC", true } };

/* The socket fills many times, and a Read arrives in the middle of a Write. */
static void slow_reader_gets_whole_messages(void **state)
{
	const size_t size = 12 * MIB + 1;
	struct mock *mock =
		mock_connect(((const struct checking *)*state)->crc, SETUP(.size = size));
	struct end *end = mock->end;
	uint8_t *copy = pages(size);
	size_t length;

	fill(end->buf, size, 1);
	post(end, .op = IBV_WR_RDMA_WRITE, .id = 1, .length = size);
	post(end, .op = IBV_WR_SEND, .id = 2, .length = size);
	mock_add_read(mock,
		      (struct vb_read_request){ 7, 100, size, end->mr->rkey, (uintptr_t)end->buf });
	mock_flush(mock);
	expect_none(end->send_cq);

	const enum vb_rdmap_opcode order[] = { VB_RDMAP_WRITE, VB_RDMAP_READ_RESPONSE,
					       VB_RDMAP_SEND };

	for (size_t i = 0; i < COUNT(order); i++) {
		assert_int_equal(read_message(mock, copy, &length).opcode, order[i]);
		assert_int_equal(length, size);
		assert_memory_equal(copy, end->buf, size);
	}
	expect_ok(end->send_cq, 1);
	expect_ok(end->send_cq, 2);
}

static void four_kinds_of_send_go_out(void **state)
{
	struct mock *mock = mock_connect(true, DEFAULTS);

	for (unsigned int kind = 0; kind < 4; kind++) {
		struct request request;

		prepare(&request, mock->end,
			WORK(.op = kind & 1 ? IBV_WR_SEND_WITH_INV : IBV_WR_SEND, .length = kind,
			     .flags = kind & 2 ? IBV_SEND_SOLICITED : 0));
		request.wr.invalidate_rkey = 0x01020304;
		assert_ok(post_request(mock->end, &request));
		assert_int_equal(expect_ok(mock->end->send_cq, 0).opcode, IBV_WC_SEND);

		struct vb_segment segment = mock_read(mock);

		assert_int_equal(segment.opcode, 3 + kind);
		assert_int_equal(segment.stag, kind & 1 ? 0x01020304 : 0);
		assert_int_equal(segment.msn, 1 + kind);
		assert_int_equal(segment.size, kind);
	}
}

static void four_kinds_of_send_come_in(void **state)
{
	struct mock *mock = mock_connect(true, DEFAULTS);
	struct end *end = mock->end;
	struct ibv_mr *mr;

	for (unsigned int kind = 0; kind < 4; kind++) {
		struct ibv_cq *cq;
		void *context;

		mr = region(end->pd, end->buf + KIB, 8, FULL_ACCESS);
		assert_ok(ibv_req_notify_cq(end->recv_cq, true));
		post_recv(end, .length = 8);
		mock_add(mock, SEGMENT(3 + kind, .stag = mr->rkey, .size = 8));
		mock_flush(mock);

		struct ibv_wc wc = expect_ok(end->recv_cq, 0);

		assert_int_equal(wc.wc_flags, kind & 1 ? IBV_WC_WITH_INV : 0);
		assert_int_equal(wc.invalidated_rkey, kind & 1 ? mr->rkey : 0);
		assert_int_equal(readable(end->channel->fd, 0), kind >= 2);
		if (kind >= 2) {
			assert_ok(ibv_get_cq_event(end->channel, &cq, &context));
			ibv_ack_cq_events(cq, 1);
		}
	}
	capture_messages();
	mock_add(mock, SEGMENT(VB_RDMAP_WRITE, .stag = mr->rkey, (uintptr_t)mr->addr, .size = 8));
	mock_flush(mock);
	assert_int_equal(mock_read_terminate(mock).error, VB_TERM_TAGGED_STAG);
	assert_zero(mr->addr, 8);
	assert_int_equal(count_messages("invalidated"), 1);
}

/* As RFC 7306 spells it out in 5.1.1 and 5.1.2. */
static uint64_t model(const struct vb_atomic_request *request, uint64_t original)
{
	uint64_t result = 0;

	if (request->opcode == VB_ATOMIC_COMPARE_SWAP)
		return (request->compare ^ original) & request->compare_mask
			       ? original
			       : (original & ~request->mask) | (request->data & request->mask);
	for (uint64_t bit = 0, carry = 0; bit < 64; bit++) {
		uint64_t sum = carry + (original >> bit & 1) + (request->data >> bit & 1);

		result |= (sum & 1) << bit;
		carry = sum >> 1 & ~request->mask >> bit;
	}
	return result;
}

static uint64_t random_word(void)
{
	return (uint64_t)rand_r(&seed) << 42 ^ (uint64_t)rand_r(&seed) << 21 ^ rand_r(&seed);
}

static void masked_atomics_match_the_rfc(void **state)
{
	struct mock *mock = mock_connect(false, DEFAULTS);
	const uint64_t *word = (uint64_t *)mock->end->buf;
	uint64_t expected = 0;

	seed = 1;
	for (uint32_t id = 1; id <= 500; id++) {
		struct vb_atomic_request request = {
			id % 2 ? VB_ATOMIC_FETCH_ADD : VB_ATOMIC_COMPARE_SWAP,
			.id = ~id,
			.stag = mock->end->mr->rkey,
			.offset = (uintptr_t)word,
		};

		request.data = random_word();
		request.mask = below(4) ? random_word() : -below(2);
		request.compare = expected ^ UINT64_C(1) << below(64);
		request.compare_mask = random_word();
		mock_add_atomic(mock, request);
		mock_flush(mock);

		struct vb_segment segment = mock_read(mock);

		assert_int_equal(segment.opcode, VB_RDMAP_ATOMIC_RESPONSE);
		assert_int_equal(segment.msn, id);
		assert_int_equal(vb_atomic_response_get(segment.payload).id, request.id);
		assert_int_equal(vb_atomic_response_get(segment.payload).original, expected);
		expected = model(&request, expected);
	}
	assert_int_equal(qp_state(mock->end), IBV_QPS_RTS);
	assert_int_equal(*word, expected);
}

/* A burst may wait for a batch, but not for a verb that the program never calls. */
static void burst_goes_out_without_another_call(void **state)
{
	struct mock *mock = mock_connect(false, SETUP(.depth = 64));

	for (int round = 0; round < 20; round++) {
		for (int i = 0; i < 10; i++)
			post(mock->end, .op = IBV_WR_RDMA_WRITE, .length = 8, .unsignaled = i < 9);
		for (int i = 0; i < 10; i++)
			assert_int_equal(mock_read(mock).size, 8);
		expect_ok(mock->end->send_cq, 0);
		if (round % 2)
			expect_none(mock->end->send_cq);
	}
}

RUN_TESTS(TABLE(any_split_gives_the_same_messages, splits),
	  TABLE(slow_reader_gets_whole_messages, checkings), TEST(four_kinds_of_send_go_out),
	  TEST(four_kinds_of_send_come_in), TEST(masked_atomics_match_the_rfc),
	  TEST(burst_goes_out_without_another_call))
