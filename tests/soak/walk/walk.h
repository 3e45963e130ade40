/*
 * A random walk over the verbs. Threads take turns at a few links, each a pair of queue pairs that
 * is made, used in both directions, broken and made again. The model does each request as it is
 * posted, and so knows every completion and every byte.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <sys/param.h>

#include "../soak.h"

#define LINKS 8
#define DEPTH 16
#define LONGEST_BATCH 4
#define LONGEST 40000 /* more than one chunk of a ring */
#define LONGEST_HEAD 256
#define SLOT (LONGEST + 2 * LONGEST_HEAD)
#define AREA (64 * KIB)
#define MAX_INLINE 128
#define PATIENCE_MS 60000
#define RECEIVE_ID (UINT64_C(1) << 32) /* set in the wr_id of a receive */
#define BIT(number) (1U << (number))

/* Not cmocka's, which would jump to another thread's stack. */
_Noreturn void walk_fail(const char *file, int line, const char *claim);
#define check(claim) ((claim) ? (void)0 : walk_fail(__FILE__, __LINE__, #claim))
#define one_in(dice, sides) (roll(dice, sides) == 0)

/* A buffer whose first `head` bytes lie after the rest, in a scatter entry of their own. */
struct buffer {
	uint8_t *slot;
	uint32_t head, length;
};

struct operation {
	enum ibv_wr_opcode opcode;
	unsigned int flags;
	uint32_t serial;
	struct buffer buffer;
	uint32_t lkey, rkey;
	uint32_t offset;      /* in the area */
	const uint8_t *bytes; /* that it sends, or must fetch */
	uint64_t compare_add, swap;
	struct ibv_mr *own_region;
	enum ibv_wc_status status; /* the model's, unless the link is cut */
};

/* A completion queue, which any thread may poll into the inboxes of its queue pairs. */
struct queue {
	pthread_mutex_t lock;
	struct ibv_cq *cq;
	struct ibv_cq_ex *extended; /* NULL if it is classic */
	struct side *sides[2 * LINKS];
};

/* One queue pair, with the requests that it makes and the memory that the other side aims at. */
struct side {
	struct end end; /* the harness's, for connecting */
	struct link *link;
	struct side *other;
	struct queue *queue;
	struct ibv_wc inbox[3 * DEPTH]; /* under the queue's lock */
	size_t inbox_count;
	atomic_uint events; /* a bit for each type */
	bool extended, shares_receives;
	struct ibv_ah *ah;

	struct memory {
		uint8_t slots[DEPTH][SLOT], receives[DEPTH][SLOT], area[AREA];
	} * memory;
	struct ibv_mr *region, *area_region;
	struct ibv_mw *window;
	uint32_t window_key, window_start, window_length; /* the length is 0 unless it is bound */

	struct operation operations[DEPTH];
	uint8_t fetches[DEPTH][LONGEST];
	uint32_t planned, posted, completed, last_signaled;
	bool doomed; /* it has posted a request that must fail */
	bool failed;

	uint8_t area_model[AREA];
	struct operation messages[DEPTH]; /* on their way here */
	uint32_t messages_sent, messages_acked, messages_arrived;
	uint32_t receives_posted, receives_completed;
};

struct link {
	pthread_mutex_t lock;
	struct dice dice;
	enum ibv_qp_type type; /* 0 while it is down */
	struct side sides[2];
	struct queue own_queue;
	struct ibv_comp_channel *channel; /* if it uses its own queue, and sleeps on that */
	bool breaking;
};

#define for_each_side(side, link)                                                                  \
	for (struct side *side = (link)->sides; side < (link)->sides + 2; side++)

extern struct world {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_srq *srq;
	struct queue queues[2];
	uint8_t noise[2 * AREA];
	atomic_ulong operations, connections, faults, unreliable, lost;
	atomic_uint opcodes; /* a bit for each that has succeeded */
} world;

static inline bool fetches(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

static inline bool writes(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static inline bool is_local(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_BIND_MW || opcode == IBV_WR_LOCAL_INV;
}

static inline bool is_message(enum ibv_wr_opcode opcode)
{
	return takes_receive(opcode) || opcode == IBV_WR_SEND_WITH_INV;
}

/* buffer.c */
int buffer_describe(struct buffer buffer, uint32_t key, struct ibv_sge sges[2]);
void buffer_fill(struct buffer buffer, const uint8_t *bytes);
/* Whether it holds these bytes, from `skip` on. */
bool buffer_holds(struct buffer buffer, uint32_t skip, const uint8_t *bytes, uint32_t length);

/* queues.c */
void queue_open(struct queue *queue, bool extended, struct ibv_comp_channel *channel);
void queue_close(struct queue *queue);
void queue_join(struct queue *queue, struct side *side);
void queue_leave(struct side *side);
void queue_resize(struct queue *queue, struct dice *dice);
/* Polls until the queue is empty, and moves the side's completions to `taken`. */
size_t queue_collect(struct side *side, struct ibv_wc *taken);
void events_collect(void);
void events_discard(struct link *link);

/* receives.c */
void shared_receives_open(void);
void shared_receives_close(void);
/* Posts until there is a receive for each message, and for `spare` more. */
void receives_post(struct side *side, uint32_t spare);
/* The buffer of a receive that has completed. It is the caller's until it is released. */
struct buffer receive_take(struct side *side, const struct ibv_wc *wc);
void receive_release(struct side *side, const struct ibv_wc *wc);

/* plan.c: each adds to the side's next batch, and to the model. */
void plan_random(struct side *side);
struct operation *plan(struct side *side, enum ibv_wr_opcode opcode, uint32_t length);
void plan_failure(struct side *side, enum ibv_wc_status status);

/* post.c */
void post_planned(struct side *side);

/* verify.c */
void verify_completion(struct side *side, const struct ibv_wc *wc);
void verify_area(const struct side *side);
void forget_operations(struct side *side);

/* wait.c */
/* Takes and verifies what has completed. */
void link_serve(struct link *link);
void await_room(struct side *side);
void await_completions(struct side *side);
void await_receives(struct side *side);
void await_error(struct side *side);
void await_event(struct side *side, enum ibv_event_type type);
/* Until all that the side has posted has had its effect, which is then verified. */
void settle(struct side *side);

/* link.c */
void link_init(struct link *link, unsigned int index);
void link_free(struct link *link);
void link_connect(struct link *link);
/* Flushes, and checks that nothing is left over. */
void link_drain(struct link *link);
void link_reconnect(struct link *link);
void link_destroy(struct link *link);
void side_register_area(struct side *side);
void side_free_window(struct side *side);

/* steps.c */
void link_step(struct link *link);
void link_finish(struct link *link);
