/*
 * Which process a packet is for. A QP number starts with its block, and so does the id by which
 * the connection manager's messages name their receiver. A request names only a port.
 */
#include <errno.h>
#include <stdlib.h>

#include "drivers/ibta/frame.h"
#include "drivers/udp/udp.h"
#include "wire/ib.h"
#include "wire/mad.h"

#define FIXED_STEPS 32
/* The kernel's limit. Requests for services that do not fit are forwarded by hand. */
#define MOST_SERVICES ((BPF_MAXINSNS - FIXED_STEPS) / 2 - IBTA_LAST_BLOCK)

#define STEP(code, constant) ((struct sock_filter)BPF_STMT(code, constant))
#define LOAD(offset) STEP(BPF_LD | BPF_W | BPF_ABS, offset)
#define APPLY(operation, constant) STEP(BPF_ALU | (operation) | BPF_K, constant)
/* Skips the first number of steps if the test holds, and otherwise the second. */
#define SKIP(test, constant, yes, no)                                                              \
	((struct sock_filter)BPF_JUMP(BPF_JMP | (test) | BPF_K, constant, yes, no))
#define JUMP(steps) STEP(BPF_JMP | BPF_JA, steps)
#define RETURN_LOADED STEP(BPF_RET | BPF_A, 0)

static struct sock_filter *add_case(struct sock_filter *at, uint32_t value, uint32_t index)
{
	*at++ = SKIP(BPF_JEQ, value, 0, 1);
	*at++ = STEP(BPF_RET | BPF_K, index);
	return at;
}

/* Leaves the block loaded, unless a service decides. */
static struct sock_filter *add_mad_steps(struct sock_filter *at, const struct udp_roster *roster)
{
	*at++ = STEP(BPF_LD | BPF_H | BPF_ABS, IBTA_MAD_AT + VB_MAD_ATTRIBUTE_AT);
	*at++ = SKIP(BPF_JEQ, VB_IB_REQ, 6, 0);
	*at++ = SKIP(BPF_JEQ, VB_IB_SIDR_REQ, 5, 0);
	*at++ = SKIP(BPF_JEQ, VB_IB_SIDR_REP, 2, 0);
	*at++ = LOAD(IBTA_MAD_AT + VB_MAD_SECOND_ID_AT);
	*at++ = SKIP(BPF_JEQ, 0, 0, 1);
	*at++ = LOAD(IBTA_MAD_AT + VB_MAD_FIRST_ID_AT);

	struct sock_filter *with_id = at++;

	*at++ = LOAD(IBTA_MAD_AT + VB_MAD_SERVICE_AT);
	for (uint32_t i = 0; i < MIN(roster->service_count, MOST_SERVICES); i++)
		at = add_case(at, roster->services[i].id,
			      roster->index_of[roster->services[i].block]);
	/* Anyone can turn a request away. If its sender is one of us, that one is sure to be awake.
	 */
	*at++ = LOAD(IBTA_MAD_AT + VB_MAD_FIRST_ID_AT);
	*with_id = JUMP((uint32_t)(at - with_id - 1));
	*at++ = APPLY(BPF_RSH, IBTA_ID_SHIFT);
	return at;
}

static struct sock_filter *compile(struct sock_filter *at, const struct udp_roster *roster)
{
	*at++ = LOAD(VB_BTH_QPN_AT - 1);
	*at++ = APPLY(BPF_AND, VB_PSN_MASK);
	*at++ = SKIP(BPF_JEQ, VB_MAD_QPN, 6, 0);
	/* A probe has a block's first QP number, and for its PSN the index that it is to try. */
	*at++ = SKIP(BPF_JSET, IBTA_QPS - 1, 3, 0);
	*at++ = LOAD(VB_BTH_PSN_AT - 1);
	*at++ = APPLY(BPF_AND, VB_PSN_MASK);
	*at++ = RETURN_LOADED;
	*at++ = APPLY(BPF_RSH, IBTA_INDEX_BITS);

	struct sock_filter *with_block = at++;

	at = add_mad_steps(at, roster);
	*with_block = JUMP((uint32_t)(at - with_block - 1));
	for (uint32_t block = 1; block <= IBTA_LAST_BLOCK; block++)
		if (roster->index_of[block] != UDP_NO_INDEX)
			at = add_case(at, block, roster->index_of[block]);
	/* The kernel's own choice would be the same for each retry, and may be a stopped process.
	 */
	*at++ = LOAD((uint32_t)(SKF_AD_OFF + SKF_AD_RANDOM));
	*at++ = APPLY(BPF_MOD, MAX(roster->members, 1));
	*at++ = RETURN_LOADED;
	return at;
}

int udp_steer(const struct udp_channel *channel)
{
	struct sock_filter *program = reallocarray(NULL, BPF_MAXINSNS, sizeof(*program));

	if (!program)
		return -ENOMEM;
	size_t length = (size_t)(compile(program, &channel->roster) - program);
	int error = vb_udp_steer(channel->receiver, program, length);

	free(program);
	return error;
}

uint32_t udp_addressee(const struct udp_roster *roster, const struct vb_frame *frame)
{
	uint32_t service;

	if (!ibta_is_request(frame, &service))
		return ibta_addressee(frame, udp_self.block);
	for (uint32_t i = 0; i < roster->service_count; i++)
		if (roster->services[i].id == service)
			return roster->services[i].block;
	return UDP_NO_BLOCK;
}

bool udp_is_withdrawal(const struct vb_frame *frame)
{
	return vb_get_be24(frame->bytes + VB_BTH_QPN_AT) == VB_MAD_QPN &&
	       frame->size >= IBTA_MAD_AT + VB_MAD_SIZE &&
	       vb_get_be16(frame->bytes + IBTA_MAD_AT + VB_MAD_ATTRIBUTE_AT) == VB_IB_REJ &&
	       !vb_get_be32(frame->bytes + IBTA_MAD_AT + VB_MAD_SECOND_ID_AT);
}
