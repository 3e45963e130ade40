#include "conversation.h"

#include <poll.h>

#include "harness/cm.h"

/* Long enough for the slowest honest error, on a machine that is loaded. */
#define HANG_MS (3 * DEADLINE_MS / 2)
#define GLANCE_MS 2
/* A buffer starts with the peer's counter, then our fetches from its own, then our pattern. */
#define FETCHED(round) (sizeof(uint64_t) * (1 + (round)))
#define SOURCE FETCHED(MOST_ROUNDS)

static const enum ibv_wr_opcode operations[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						 IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND };
#define PER_ROUND COUNT(operations)

/* The same on both sides. After the rounds, an empty Send says that a side has finished. */
struct plan {
	unsigned int rounds, window;
	size_t longest, size;
	struct {
		size_t length, landing;
	} requests[MOST_ROUNDS * PER_ROUND + 1];
	bool sleeps[2], disconnects[2], drains[2];
};

struct speaker {
	struct conversation *conversation;
	enum role role;
	struct side *self, *other;
	struct plan plan;
	struct end end; /* with one CQ, `send_cq` */
	struct rdma_cm_id *listener;
	unsigned int sends, sends_done, receives, receives_done;
	bool armed, disconnected, broken[2];
};

static struct plan make_plan(unsigned int number)
{
	struct dice dice = dice_for(number);
	struct plan plan = { .rounds = 1 + roll(&dice, MOST_ROUNDS) };

	plan.window = roll(&dice, 2) ? 1 : COUNT(plan.requests);
	plan.longest = roll_scale(&dice, LONGEST_MESSAGE);
	plan.size = SOURCE + plan.longest;
	for (unsigned int i = 0; i < plan.rounds * PER_ROUND; i++) {
		if (is_atomic(operations[i % PER_ROUND]))
			continue;
		plan.requests[i].length = 1 + roll(&dice, plan.longest);
		plan.requests[i].landing = plan.size;
		plan.size += plan.requests[i].length;
	}
	for (enum role role = CLIENT; role <= SERVER; role++) {
		plan.sleeps[role] = roll(&dice, 2);
		plan.disconnects[role] = roll(&dice, 3);
		plan.drains[role] = roll(&dice, 2);
	}
	return plan;
}

static unsigned int last_request(const struct speaker *s)
{
	return s->plan.rounds * PER_ROUND;
}

static enum ibv_wr_opcode operation(const struct speaker *s, unsigned int request)
{
	return request == last_request(s) ? IBV_WR_SEND : operations[request % PER_ROUND];
}

/* The peer's request that a receive is for. */
static unsigned int request_of(const struct speaker *s, unsigned int receive)
{
	return receive == s->plan.rounds ? last_request(s) : (receive + 1) * PER_ROUND - 1;
}

static unsigned int pattern_of(const struct speaker *s, enum role role)
{
	return 2 * s->conversation->number + role;
}

static bool failed(struct speaker *s, const char *what, int error)
{
	if (!*s->self->failure) {
		snprintf(s->self->failure, sizeof(s->self->failure), "%s", what);
		s->self->error = error;
	}
	return false;
}

/* For the three ways in which a call reports its errno. A failure without one is recorded as -1. */
#define made(s, call) ((errno = 0, (call)) || failed(s, #call, errno ?: -1))
#define done(s, call) made(s, !call)
#define verb(s, call) (!(errno = (call)) || failed(s, #call, errno))

static void begin(struct speaker *s, enum step step)
{
	s->self->step = step;
	if (s->self->trap && s->self->trap_step == step)
		s->self->trap(s->self->trap_argument);
}

static bool keep_waiting(struct speaker *s, struct wait *wait, const char *what)
{
	if (s->self->abandon && s->self->step < DESTROYING)
		return failed(s, "abandoned", 0);
	if (!wait_more(wait))
		fail_msg("conversation %u: the %s hangs, awaiting %s (%u/%u sends, %u/%u receives)",
			 s->conversation->number, s->role == CLIENT ? "client" : "server", what,
			 s->sends_done, s->sends, s->receives_done, s->receives);
	return true;
}

/* Until a peer has shown itself to the library, only the test can tell that it has gone. */
static bool await_flag(struct speaker *s, atomic_bool *flag)
{
	for (struct wait wait = wait_begin(HANG_MS); !*flag;)
		if (s->other->gone || !keep_waiting(s, &wait, "its peer"))
			return *flag || failed(s, "no peer", 0);
	return true;
}

static bool take_cm_event(struct speaker *s, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	if (!done(s, rdma_get_cm_event(s->end.cm_channel, &event)))
		return false;
	struct rdma_cm_event seen = *event;

	assert_ok(rdma_ack_cm_event(event));
	s->end.id = seen.id;
	s->disconnected |= seen.event == RDMA_CM_EVENT_DISCONNECTED;
	return seen.event == type || failed(s, rdma_event_str(seen.event), 0);
}

static bool await_cm(struct speaker *s, enum rdma_cm_event_type type)
{
	for (struct wait wait = wait_begin(HANG_MS); !readable(s->end.cm_channel->fd, GLANCE_MS);) {
		if (type == RDMA_CM_EVENT_CONNECT_REQUEST && s->other->gone)
			return failed(s, "no peer", 0);
		if (!keep_waiting(s, &wait, rdma_event_str(type)))
			return false;
	}
	return take_cm_event(s, type);
}

static bool open_by_hand(struct speaker *s)
{
	struct ibv_device **list;

	if (!made(s, list = ibv_get_device_list(NULL)))
		return false;
	bool opened = made(s, s->end.context = ibv_open_device(list[0]));

	ibv_free_device_list(list);
	return opened;
}

static bool find_server(struct speaker *s)
{
	struct end *end = &s->end;

	if (!done(s, rdma_create_id(end->cm_channel, &end->id, NULL, RDMA_PS_TCP)) ||
	    !await_flag(s, &s->other->addressable))
		return false;
	return done(s, try_resolve(end->id, NULL, s->other->port)) &&
	       await_cm(s, RDMA_CM_EVENT_ADDR_RESOLVED) &&
	       done(s, rdma_resolve_route(end->id, DEADLINE_MS)) &&
	       await_cm(s, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static bool await_client(struct speaker *s)
{
	if (!done(s, rdma_create_id(s->end.cm_channel, &s->listener, NULL, RDMA_PS_TCP)) ||
	    !done(s, try_bind(s->listener, NULL, 0)) || !done(s, rdma_listen(s->listener, 1)))
		return false;
	s->self->port = rdma_get_src_port(s->listener);
	s->self->addressable = true;
	return await_cm(s, RDMA_CM_EVENT_CONNECT_REQUEST);
}

static bool open_by_cm(struct speaker *s)
{
	if (!made(s, s->end.cm_channel = rdma_create_event_channel()) ||
	    !(s->role == CLIENT ? find_server(s) : await_client(s)))
		return false;
	s->end.context = s->end.id->verbs;
	return true;
}

static bool create_qp(struct speaker *s)
{
	struct end *end = &s->end;
	struct ibv_qp_init_attr init = qp_init_attr(end);

	init.recv_cq = end->send_cq;
	if (!end->id)
		return made(s, end->qp = ibv_create_qp(end->pd, &init));
	return done(s, rdma_create_qp(end->id, end->pd, &init)) && (end->qp = end->id->qp);
}

static bool create(struct speaker *s)
{
	struct end *end = &s->end;
	struct ibv_port_attr port;

	if (!made(s, end->pd = ibv_alloc_pd(end->context)) ||
	    !made(s, end->mr = ibv_reg_mr(end->pd, end->buf, s->plan.size, FULL_ACCESS)) ||
	    !made(s, end->channel = ibv_create_comp_channel(end->context)) ||
	    !made(s, end->send_cq = ibv_create_cq(end->context, 64, NULL, end->channel, 0)) ||
	    !create_qp(s) || !verb(s, ibv_query_port(end->context, PORT, &port)) ||
	    !done(s, ibv_query_gid(end->context, PORT, profile.gid_index, &end->self.gid)))
		return false;
	end->self.lid = port.lid;
	end->self.qpn = end->qp->qp_num;
	end->self.psn = pattern_of(s, s->role) * 4099 % (1 << 24);
	end->self.mr = *end->mr;
	s->self->card = end->self;
	return true;
}

static bool post_receives(struct speaker *s)
{
	for (; s->receives <= s->plan.rounds; s->receives++) {
		unsigned int request = request_of(s, s->receives);

		if (!verb(s, try_post_recv(&s->end, .id = ~(uint64_t)s->receives,
					   .offset = s->plan.requests[request].landing,
					   .length = s->plan.requests[request].length)))
			return false;
	}
	return true;
}

static bool step_up(struct speaker *s, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr;
	int mask = step_attr(&s->end, state, &attr);

	return verb(s, ibv_modify_qp(s->end.qp, &attr, mask));
}

static bool connect_by_hand(struct speaker *s)
{
	s->self->addressable = true;
	if (!await_flag(s, &s->other->addressable))
		return false;
	s->end.remote = s->other->card;
	if (!step_up(s, IBV_QPS_INIT) || !post_receives(s) || !step_up(s, IBV_QPS_RTR) ||
	    !step_up(s, IBV_QPS_RTS))
		return false;
	s->self->ready = true;
	return await_flag(s, &s->other->ready);
}

static bool connect_by_cm(struct speaker *s)
{
	struct rdma_conn_param *param = PARAM(.responder_resources = 4, .initiator_depth = 4);

	if (!post_receives(s) ||
	    !(s->role == CLIENT ? done(s, rdma_connect(s->end.id, param))
				: done(s, rdma_accept(s->end.id, param))) ||
	    !await_cm(s, RDMA_CM_EVENT_ESTABLISHED))
		return false;
	s->end.remote = s->other->card;
	return true;
}

static bool post_next(struct speaker *s)
{
	size_t landing = s->plan.requests[s->sends].landing;
	struct work work = { .op = operation(s, s->sends),
			     .id = s->sends,
			     .length = s->plan.requests[s->sends].length,
			     .offset = SOURCE,
			     .remote_offset = landing,
			     .compare_add = 1 };

	if (work.op == IBV_WR_RDMA_READ) {
		work.offset = landing;
		work.remote_offset = SOURCE;
	} else if (is_atomic(work.op)) {
		work.offset = FETCHED(s->sends / PER_ROUND);
		work.length = sizeof(uint64_t);
	}
	return verb(s, post_work(&s->end, &work)) && ++s->sends;
}

static void assert_landed(struct speaker *s, unsigned int request, enum role at)
{
	assert_filled(s->conversation->buffers[at] + s->plan.requests[request].landing,
		      s->plan.requests[request].length, pattern_of(s, !at));
}

static void check_send(struct speaker *s, unsigned int request)
{
	enum ibv_wr_opcode op = operation(s, request);
	unsigned int round = request / PER_ROUND;

	if (is_atomic(op))
		assert_int_equal(*(uint64_t *)(s->end.buf + FETCHED(round)), round);
	else if (op == IBV_WR_RDMA_READ)
		assert_landed(s, request, s->role);
	else if (has(ACKS))
		assert_landed(s, request, !s->role);
}

static void check_receive(struct speaker *s, unsigned int receive, uint32_t length)
{
	unsigned int request = request_of(s, receive);

	assert_int_equal(length, s->plan.requests[request].length);
	assert_landed(s, request, s->role);
	if (receive < s->plan.rounds)
		assert_landed(s, receive * PER_ROUND, s->role); /* the Write before it */
}

static void account_for(struct speaker *s, const struct ibv_wc *wc)
{
	bool received = (int64_t)wc->wr_id < 0;
	unsigned int index = received ? s->receives_done++ : s->sends_done++;

	assert_int_equal(received ? ~wc->wr_id : wc->wr_id, index);
	assert_true(index < (received ? s->receives : s->sends));
	if (wc->status) {
		s->broken[received] = true;
		failed(s, ibv_wc_status_str(wc->status), 0);
		return;
	}
	assert_false(s->broken[received]);
	if (received)
		check_receive(s, index, wc->byte_len);
	else
		check_send(s, index);
}

/* A side that sleeps polls only after an event, so that a lost one is a hang. */
static bool take_completion(struct speaker *s)
{
	struct end *end = &s->end;
	struct ibv_wc wc;

	if (s->armed) {
		struct ibv_cq *cq;
		void *context;

		if (!readable(end->channel->fd, GLANCE_MS))
			return false;
		assert_ok(ibv_get_cq_event(end->channel, &cq, &context));
		ibv_ack_cq_events(cq, 1);
		s->armed = false;
	}
	if (s->plan.sleeps[s->role])
		assert_ok(ibv_req_notify_cq(end->send_cq, 0));
	int count = ibv_poll_cq(end->send_cq, 1, &wc);

	assert_in_range(count, 0, 1);
	if (count)
		account_for(s, &wc);
	else
		s->armed = s->plan.sleeps[s->role];
	return count;
}

static bool is_drained(const struct speaker *s)
{
	return s->sends_done == s->sends && s->receives_done == s->receives;
}

static void flush(struct speaker *s)
{
	move_to(&s->end, IBV_QPS_ERR);
	for (struct wait wait = wait_begin(HANG_MS); !is_drained(s);)
		if (!take_completion(s) && !keep_waiting(s, &wait, "flushes"))
			break;
}

static bool peer_has_left(struct speaker *s)
{
	if (!s->end.id)
		return s->other->gone;
	return readable(s->end.cm_channel->fd, 0) &&
	       (take_cm_event(s, RDMA_CM_EVENT_DISCONNECTED), true);
}

static bool transfer(struct speaker *s)
{
	unsigned int last = last_request(s);
	struct wait wait = wait_begin(HANG_MS);

	while (!*s->self->failure && (s->sends <= last || !is_drained(s))) {
		unsigned int outstanding = s->sends - s->sends_done;

		if (s->sends <= last && outstanding < (s->sends == last ? 1 : s->plan.window))
			post_next(s);
		else if (take_completion(s))
			wait = wait_begin(HANG_MS);
		/* Requests must fail by themselves. Receives wait for ever, as on a card. */
		else if (!outstanding && peer_has_left(s))
			flush(s);
		else
			keep_waiting(s, &wait, "a completion");
	}
	return !*s->self->failure;
}

/* A side that does not disconnect just destroys its id. */
static void disconnect(struct speaker *s)
{
	if (s->end.id && s->plan.disconnects[s->role] && done(s, rdma_disconnect(s->end.id)) &&
	    !s->disconnected)
		await_cm(s, RDMA_CM_EVENT_DISCONNECTED);
}

static void destroy(struct speaker *s)
{
	struct end *end = &s->end;

	if (end->qp && s->plan.drains[s->role])
		flush(s);
	if (end->qp)
		destroy_qp(end);
	if (end->send_cq)
		assert_ok(ibv_destroy_cq(end->send_cq));
	if (end->channel)
		assert_ok(ibv_destroy_comp_channel(end->channel));
	if (end->mr)
		assert_ok(ibv_dereg_mr(end->mr));
	if (end->pd)
		assert_ok(ibv_dealloc_pd(end->pd));
	if (end->id)
		assert_ok(rdma_destroy_id(end->id));
	else if (end->context)
		assert_ok(ibv_close_device(end->context));
	if (s->listener)
		assert_ok(rdma_destroy_id(s->listener));
	if (end->cm_channel)
		rdma_destroy_event_channel(end->cm_channel);
}

void converse(struct conversation *conversation, enum role role)
{
	bool by_hand = conversation->by_hand;
	struct speaker s = {
		.conversation = conversation,
		.role = role,
		.self = &conversation->sides[role],
		.other = &conversation->sides[!role],
		.plan = make_plan(conversation->number),
		.end = { .setup = *SETUP(.depth = 32, .timeout = 14),
			 .buf = conversation->buffers[role] },
	};

	memset(s.end.buf, 0, s.plan.size);
	fill(s.end.buf + SOURCE, s.plan.longest, pattern_of(&s, role));
	if ((begin(&s, OPENING), by_hand ? open_by_hand(&s) : open_by_cm(&s)) &&
	    (begin(&s, CREATING), create(&s)) &&
	    (begin(&s, CONNECTING), by_hand ? connect_by_hand(&s) : connect_by_cm(&s)) &&
	    (begin(&s, TRANSFERRING), transfer(&s))) {
		begin(&s, DISCONNECTING);
		disconnect(&s);
	}
	begin(&s, DESTROYING);
	destroy(&s);
	s.self->step = FINISHED;
	s.self->gone = true;
}
