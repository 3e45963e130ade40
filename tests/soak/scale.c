#include "scale.h"

#define CALLS_AT_ONCE 32

void crowd_destroy_member(struct crowd *crowd, size_t index)
{
	struct member *member = &crowd->members[index];

	if (member->id) {
		if (member->qp)
			rdma_destroy_qp(member->id);
		assert_ok(rdma_destroy_id(member->id));
	} else if (member->qp) {
		assert_ok(ibv_destroy_qp(member->qp));
	}
	*member = (struct member){ 0 };
}

static void crowd_close(void *object)
{
	struct crowd *crowd = object;

	for (size_t i = 0; i < crowd->size; i++)
		crowd_destroy_member(crowd, i);
	free(crowd);
}

struct crowd *crowd_open(const struct setup *setup, size_t size)
{
	struct end *end = end_new(setup);

	end->setup.cq_size = (int)(size * setup->depth);
	end->cm_channel = rdma_create_event_channel();
	assert_non_null(end->cm_channel);
	assert_ok(rdma_create_id(end->cm_channel, &end->id, NULL, RDMA_PS_TCP));
	assert_ok(try_bind(end->id, NULL, 0));
	end_populate(end, end->id->verbs);
	destroy_qp(end);
	assert_ok(rdma_listen(end->id, 0));

	struct crowd *crowd = calloc(1, sizeof(*crowd) + size * sizeof(struct member));

	assert_non_null(crowd);
	crowd->end = end;
	crowd->size = size;
	defer(crowd_close, crowd);
	return crowd;
}

struct end *as_end(const struct crowd *crowd, size_t member)
{
	static struct end view;

	view = *crowd->end;
	view.qp = crowd->members[member].qp;
	return &view;
}

static void make_qp(struct crowd *crowd, struct member *member)
{
	struct ibv_qp_init_attr init = qp_init_attr(crowd->end);

	if (member->id)
		assert_ok(rdma_create_qp(member->id, crowd->end->pd, &init));
	member->qp = member->id ? member->id->qp : ibv_create_qp(crowd->end->pd, &init);
	assert_non_null(member->qp);
}

void crowd_call(struct crowd *crowd, size_t index, in_port_t port, uint32_t theirs)
{
	struct member *member = &crowd->members[index];

	assert_ok(rdma_create_id(crowd->end->cm_channel, &member->id, (void *)(uintptr_t)theirs,
				 RDMA_PS_TCP));
	assert_ok(try_resolve(member->id, NULL, port));
	make_qp(crowd, member);
}

static void accept_call(struct crowd *crowd, const struct seen *request)
{
	uint32_t index;

	memcpy(&index, request->data, sizeof(index));
	assert_in_range(index, 0, crowd->size - 1);
	assert_null(crowd->members[index].id);
	crowd->members[index].id = request->event.id;
	make_qp(crowd, &crowd->members[index]);
	assert_ok(rdma_accept(request->event.id, USUAL));
}

void crowd_serve(struct crowd *crowd, size_t established)
{
	while (crowd->established < established) {
		struct seen seen = next_event(crowd->end->cm_channel);
		struct rdma_cm_id *id = seen.event.id;
		uint32_t theirs = (uintptr_t)id->context;

		if (seen.event.event == RDMA_CM_EVENT_ADDR_RESOLVED) {
			assert_ok(rdma_resolve_route(id, DEADLINE_MS));
		} else if (seen.event.event == RDMA_CM_EVENT_ROUTE_RESOLVED) {
			assert_ok(rdma_connect(id, PARAM(.private_data = &theirs,
							 .private_data_len = sizeof(theirs))));
		} else if (seen.event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
			accept_call(crowd, &seen);
		} else {
			assert_string_equal(rdma_event_str(seen.event.event),
					    "RDMA_CM_EVENT_ESTABLISHED");
			crowd->established++;
		}
	}
}

static void grow_by_cm(struct crowd *crowd, struct peer *peer, size_t count)
{
	in_port_t port = rdma_get_src_port(crowd->end->id);

	tell(peer, &port, sizeof(port));
	hear(peer, &port, sizeof(port));
	for (size_t next = crowd->established; peer->pid && next < count; next++) {
		crowd_call(crowd, next, port, next);
		if (next >= CALLS_AT_ONCE)
			crowd_serve(crowd, next - CALLS_AT_ONCE);
	}
	crowd_serve(crowd, count);
}

static void grow_by_hand(struct crowd *crowd, struct peer *peer, size_t count)
{
	size_t first = crowd->established, added = count - first;
	uint32_t *numbers = calloc(added, sizeof(*numbers));

	for (size_t i = 0; i < added; i++) {
		make_qp(crowd, &crowd->members[first + i]);
		numbers[i] = crowd->members[first + i].qp->qp_num;
	}
	tell(peer, numbers, added * sizeof(*numbers));
	hear(peer, numbers, added * sizeof(*numbers));
	for (size_t i = 0; i < added; i++) {
		struct end *end = as_end(crowd, first + i);

		end->remote.qpn = numbers[i];
		bring_up(end, IBV_QPS_RTS);
	}
	free(numbers);
	crowd->established = count;
}

void crowd_grow(struct crowd *crowd, struct peer *peer, size_t count, bool by_hand)
{
	tell(peer, &crowd->end->self, sizeof(struct card));
	hear(peer, &crowd->end->remote, sizeof(struct card));
	(by_hand ? grow_by_hand : grow_by_cm)(crowd, peer, count);
	meet(peer);
}

uint32_t *shuffled(size_t count, uint64_t stream)
{
	uint32_t *order = calloc(count, sizeof(*order));
	struct dice dice = dice_for(stream);

	assert_non_null(order);
	defer(free, order);
	for (uint32_t i = 0; i < count; i++) {
		uint32_t other = roll(&dice, i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

size_t resident_bytes(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	size_t resident = 0;

	assert_non_null(file);
	assert_int_equal(fscanf(file, "%*u %zu", &resident), 1);
	fclose(file);
	return resident * PAGE;
}

static size_t growth(size_t before, size_t count)
{
	size_t now = resident_bytes();

	return now > before ? (now - before) / count : 0;
}

void assert_grew_less(size_t before, size_t count, size_t bytes_each)
{
	/* A sanitizer's own memory would count. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
	await(growth(before, count) < bytes_each);
#endif
	printf("%zu bytes for each of %zu\n", growth(before, count), count);
}
