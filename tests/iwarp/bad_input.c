/* What a peer gets wrong draws the right Terminate, places nothing, and ends its connection alone.
 */
#include "mock.h"

/* The peer is given a small region in the middle of the buffer. */
#define START_AT (8 * KIB)
#define LENGTH 64

enum flaw {
	NO_FLAW,
	WRONG_KEY,
	OTHER_PD,
	NO_RIGHT,
	BELOW,
	BEYOND,
	WRAPPING,
	MISALIGNED,
	WRONG_CRC,
	UNEXPECTED, /* no receive is posted, or no Read or atomic is out */
};

#define WRITE VB_RDMAP_WRITE
#define READ VB_RDMAP_READ_REQUEST
#define ANSWER VB_RDMAP_READ_RESPONSE
#define SEND VB_RDMAP_SEND
#define INVALIDATE VB_RDMAP_SEND_INVALIDATE
#define ATOMIC VB_RDMAP_ATOMIC_REQUEST
#define ORIGINAL VB_RDMAP_ATOMIC_RESPONSE

static const struct bad {
	const char *name;
	enum vb_rdmap_opcode opcode;
	uint16_t code; /* as the RFCs number it */
	enum flaw flaw;
	uint8_t at, flip; /* bits to change in the ULPDU */
	int grow;
} bads[] = {
	{ "write, CRC", WRITE, 0x2002, WRONG_CRC },
	{ "write, key", WRITE, 0x1100, WRONG_KEY },
	{ "write, other PD", WRITE, 0x1102, OTHER_PD },
	{ "write, no right", WRITE, 0x0102, NO_RIGHT },
	{ "write, below", WRITE, 0x1101, BELOW },
	{ "write, beyond", WRITE, 0x1101, BEYOND },
	{ "write, wrapping", WRITE, 0x1103, WRAPPING },
	{ "write, DDP version", WRITE, 0x1104, .at = 0, .flip = 0x03 },
	{ "write, RDMAP version", WRITE, 0x0205, .at = 1, .flip = 0xc0 },
	{ "write, untagged", WRITE, 0x0206, .at = 0, .flip = 0x80 },
	{ "write, half a header", WRITE, 0x02ff, .grow = -LENGTH - 7 },
	{ "write, no header", WRITE, 0x02ff, .grow = -LENGTH - VB_TAGGED_HEADER },
	{ "send, CRC", SEND, 0x2002, WRONG_CRC },
	{ "send, no receive", SEND, 0x1202, UNEXPECTED },
	{ "send, too long", SEND, 0x1205, .grow = 1 },
	{ "send, DDP version", SEND, 0x1206, .at = 0, .flip = 0x01 },
	{ "send, tagged", SEND, 0x0206, .at = 0, .flip = 0x80 },
	{ "send, as immediate data", SEND, 0x0206, .at = 1, .flip = 3 ^ 8 },
	{ "send, unknown opcode", SEND, 0x0206, .at = 1, .flip = 3 ^ 15 },
	{ "send, other queue", SEND, 0x1201, .at = 9, .flip = 1 },
	{ "send, unknown queue", SEND, 0x1201, .at = 6, .flip = 0x80 },
	{ "send, old MSN", SEND, 0x1203, .at = 13, .flip = 1 },
	{ "send, early MSN", SEND, 0x1203, .at = 13, .flip = 3 },
	{ "send, offset", SEND, 0x1204, .at = 17, .flip = 8 },
	{ "invalidate, key", INVALIDATE, 0x0109, WRONG_KEY },
	{ "invalidate, other PD", INVALIDATE, 0x0109, OTHER_PD },
	{ "invalidate, local key", INVALIDATE, 0x0109, NO_RIGHT },
	{ "read, key", READ, 0x0100, WRONG_KEY },
	{ "read, other PD", READ, 0x0103, OTHER_PD },
	{ "read, no right", READ, 0x0102, NO_RIGHT },
	{ "read, beyond", READ, 0x0101, BEYOND },
	{ "read, wrapping", READ, 0x0104, WRAPPING },
	{ "read, MSN", READ, 0x1203, .at = 13, .flip = 3 },
	{ "read, offset", READ, 0x1204, .at = 17, .flip = 4 },
	{ "read, not last", READ, 0x02ff, .at = 0, .flip = 0x40 },
	{ "read, short", READ, 0x02ff, .grow = -1 },
	{ "read, long", READ, 0x1205, .grow = 1 },
	{ "atomic, key", ATOMIC, 0x0100, WRONG_KEY },
	{ "atomic, below", ATOMIC, 0x0101, BELOW },
	{ "atomic, misaligned", ATOMIC, 0x0207, MISALIGNED },
	{ "atomic, unknown kind", ATOMIC, 0x0206, .at = 21, .flip = 1 },
	{ "answer, to nothing", ANSWER, 0x0206, UNEXPECTED },
	{ "answer, key", ANSWER, 0x1100, WRONG_KEY },
	{ "answer, offset", ANSWER, 0x1101, BEYOND },
	{ "answer, long", ANSWER, 0x1101, .grow = 1 },
	{ "answer, short", ANSWER, 0x1101, .grow = -1 },
	{ "original, to nothing", ORIGINAL, 0x0206, UNEXPECTED },
	{ "original, identifier", ORIGINAL, 0x0207, .at = 18, .flip = 1 },
};

static void free_pd(void *pd)
{
	assert_ok(ibv_dealloc_pd(pd));
}

static struct ibv_mr *offer_region(struct end *end, enum flaw flaw)
{
	struct ibv_pd *pd = end->pd;

	if (flaw == OTHER_PD) {
		pd = ibv_alloc_pd(end->context);
		defer(free_pd, pd);
	}
	return region(pd, end->buf + START_AT, LENGTH,
		      flaw == NO_RIGHT ? IBV_ACCESS_LOCAL_WRITE : FULL_ACCESS);
}

/* Has Verbena post the Read or atomic that is then answered badly. Returns an atomic's id. */
static uint32_t draw_request(struct mock *mock, const struct bad *row, const struct ibv_mr *mr)
{
	if (row->flaw == UNEXPECTED)
		return 0;
	post(mock->end, .op = row->opcode == ANSWER ? IBV_WR_RDMA_READ : IBV_WR_ATOMIC_CMP_AND_SWP,
	     .length = row->opcode == ANSWER ? LENGTH : 8, .local = mr);
	return vb_get_be32(mock_read(mock).payload + 4);
}

static uint8_t *add_message(struct mock *mock, const struct bad *row, const struct ibv_mr *mr)
{
	const int shifts[] = { [BELOW] = -8, [BEYOND] = 1, [MISALIGNED] = 4, [UNEXPECTED] = 0 };
	uint64_t at = row->flaw == WRAPPING ? UINT64_MAX : (uintptr_t)mr->addr + shifts[row->flaw];
	uint32_t key = row->flaw == WRONG_KEY ? mr->rkey ^ 0x5a5a5a5a : mr->rkey;
	uint8_t original[VB_ATOMIC_RESPONSE_SIZE];

	switch (row->opcode) {
	case READ:
		return mock_add_read(mock, (struct vb_read_request){ 1, 0, LENGTH, key, at });
	case ATOMIC:
		return mock_add_atomic(mock, (struct vb_atomic_request){ .stag = key, at, 1 });
	case ORIGINAL:
		vb_atomic_response_put(
			original, (struct vb_atomic_response){ draw_request(mock, row, mr), 1 });
		return mock_add(mock, SEGMENT(ORIGINAL, .payload = original, sizeof(original)));
	case ANSWER:
		draw_request(mock, row, mr);
		/* fall through */
	case WRITE:
		return mock_add(mock, SEGMENT(row->opcode, .stag = key, at, .size = LENGTH));
	default:
		return mock_add(mock, SEGMENT(row->opcode, .stag = key,
					      .size = row->opcode == SEND ? LENGTH : 0));
	}
}

static void expect_sole_failure(struct mock *mock, struct pair bystanders)
{
	struct end *end = mock->end;

	assert_int_equal(expect_cm(end->id, DISCONNECTED).event.status, -ECONNRESET);
	assert_int_equal(qp_state(end), IBV_QPS_ERR);
	assert_zero(end->buf, end->setup.size);
	assert_int_equal(count_messages(""), 1);
	exchange(bystanders.a, bystanders.b);
}

static void bad_message(void **state)
{
	const struct bad *row = *state;
	struct pair bystanders = pair_open(DEFAULTS);
	struct mock *mock = mock_connect(true, DEFAULTS);
	struct end *end = mock->end;
	const struct ibv_mr *mr = offer_region(end, row->flaw);

	capture_messages();
	if (row->flaw != UNEXPECTED)
		post_recv(end, .length = LENGTH);

	uint8_t *ulpdu = add_message(mock, row, mr);
	uint32_t size = vb_fpdu_ulpdu_size(ulpdu - VB_FPDU_PREFIX) + row->grow;

	ulpdu[row->at] ^= row->flip;
	mock_reseal(mock, size);
	mock->output[mock->size - 1] ^= row->flaw == WRONG_CRC;
	/* Nothing after it may land either. */
	mock_add(mock, SEGMENT(WRITE, .stag = end->mr->rkey, (uintptr_t)end->buf, .size = 8));
	mock_flush(mock);

	struct vb_terminate terminate = mock_read_terminate(mock);

	assert_int_equal(terminate.error, row->code);
	if (row->flaw == WRONG_CRC || size < VB_TAGGED_HEADER) {
		assert_null(terminate.culprit);
	} else {
		assert_non_null(terminate.culprit);
		assert_memory_equal(terminate.culprit, ulpdu, terminate.culprit_size);
	}
	if (row->flaw != UNEXPECTED)
		assert_int_not_equal(next_completion(end->recv_cq).status, IBV_WC_SUCCESS);
	expect_sole_failure(mock, bystanders);
}

static void more_reads_than_were_agreed(void **state)
{
	struct pair bystanders = pair_open(DEFAULTS);
	struct mock *mock = mock_connect(false, DEFAULTS);
	struct vb_read_request read = { 1, 0, 8, mock->end->mr->rkey, (uintptr_t)mock->end->buf };

	capture_messages();
	for (int i = 0; i <= mock->heard.ird; i++)
		mock_add_read(mock, read);
	mock_flush(mock);
	for (int i = 0; i < mock->heard.ird; i++)
		assert_int_equal(mock_read(mock).opcode, ANSWER);
	assert_int_equal(mock_read_terminate(mock).error, 0x1202);
	expect_sole_failure(mock, bystanders);
}

static void stream_that_ends_within_a_frame(void **state)
{
	struct mock *mock = mock_connect(false, DEFAULTS);
	struct end *end = mock->end;

	post_recv(end, .length = LENGTH);
	mock_add(mock, SEGMENT(SEND, .size = LENGTH));
	mock_write(mock, mock->output, mock->size - 1);
	shutdown(mock->socket, SHUT_WR);
	expect(end->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	assert_int_equal(expect_cm(end->id, DISCONNECTED).event.status, -ECONNRESET);
	assert_zero(end->buf, LENGTH);
}

/* Without a CRC to catch it, damage reaches every check, and may even be a valid message. */
static void random_damage_stays_within_the_region(void **state)
{
	unsigned int seed = 1;

	capture_messages();
	for (int round = 0; round < 200; round++) {
		struct mock *mock = mock_connect(false, DEFAULTS);
		struct end *end = mock->end;
		const struct ibv_mr *mr = offer_region(end, NO_FLAW);
		const enum vb_rdmap_opcode opcodes[] = { ANSWER, WRITE, READ, SEND, ATOMIC };

		post_recv(end, .length = LENGTH, .local = mr);
		for (size_t i = 0; i < COUNT(opcodes); i++)
			add_message(mock, &(struct bad){ .opcode = opcodes[i] }, mr);
		for (int flips = 1 + rand_r(&seed) % 8; flips; flips--)
			mock->output[rand_r(&seed) % mock->size] ^= 1 << rand_r(&seed) % 8;
		mock_flush(mock);
		shutdown(mock->socket, SHUT_WR);
		expect_cm(end->id, DISCONNECTED);
		assert_zero(end->buf, START_AT);
		assert_zero(end->buf + START_AT + LENGTH, end->setup.size - START_AT - LENGTH);
		release_now((void *)mr);
		release_now(end);
		release_now(mock);
	}
}

RUN_TESTS(TABLE(bad_message, bads), TEST(more_reads_than_were_agreed),
	  TEST(stream_that_ends_within_a_frame), TEST(random_damage_stays_within_the_region))
