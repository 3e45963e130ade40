/* Another process on the `ib` fabric, which may write anything into what the two share. */
#include <unistd.h>

#include "build_id.h"
#include "core/lock.h"
#include "core/xrc.h"
#include "drivers/shm/qp.h"
#include "manager.h"
#include "os/bell.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/segment.h"

#define LID 1
#define SCRIBBLED_FRAMES 16

static struct {
	uint32_t node;
	int socket;
	struct shm_ring *ring;
	struct shm_status *status;
	uint32_t produced, consumed, refused;
	bool uses_cm;
} peer;

static void start(void)
{
	host_start("ib");
	host.group.raw[0] = 0xff;
}

/* The peer looks into the host for its ring, and for what it could have learnt from that. */
static struct shm_link *host_link(void)
{
	return shm_node->link_to[peer.node];
}

/* The host cannot write to it directly, since it names no PID namespace. */
static void say_hello(struct input *in)
{
	struct shm_hello hello = { .build = VB_BUILD_ID, .node = peer.node };

	vb_enter();
	int fds[] = { vb_segment_create("ring", sizeof(*peer.ring)),
		      vb_segment_create("status", sizeof(*peer.status)), vb_bell_open() };

	peer.ring = vb_segment_map(fds[0], sizeof(*peer.ring), true);
	peer.status = vb_segment_map(fds[1], sizeof(*peer.status), true);
	peer.socket = vb_fabric_call(shm_node_name(shm_node->number).text);
	if (take_chance(in, 4))
		damage(in, &hello, offsetof(struct shm_hello, pid_namespace));
	size_t size = take_near(in, sizeof(hello)), count = take_near(in, vb_count_of(fds));

	check(!vb_local_send(peer.socket, &hello, MIN(size, sizeof(hello)), fds,
			     MIN(count, vb_count_of(fds))));
	for (size_t i = 0; i < vb_count_of(fds); i++)
		vb_fd_close(fds[i]);
	vb_leave();
	host_pump();
}

static void hang_up(void)
{
	vb_enter();
	vb_fd_close(peer.socket);
	vb_leave();
	peer.socket = -1;
}

static uint32_t receipt(void)
{
	return peer.refused << SHM_CONSUMED_BITS | (peer.consumed & SHM_CONSUMED_MASK);
}

/* `bytes` is NULL where any will do. */
static void publish(struct input *in, struct shm_frame frame, const void *bytes, uint32_t size)
{
	if (size && frame.length > SHM_INLINE_SIZE) {
		frame.chunk.at = take_near(in, take_chance(in, 8) ? SHM_DATA_SIZE - size : 0);
		frame.chunk.size = take_near(in, size);
		if (bytes && frame.chunk.at <= SHM_DATA_SIZE - size)
			memcpy(peer.ring->data + frame.chunk.at, bytes, size);
	} else if (size) {
		memset(frame.bytes, 1, sizeof(frame.bytes));
	}
	frame.receipt = receipt();
	frame.stamp = peer.produced + 1;
	damage(in, &frame, sizeof(frame));
	peer.ring->frames[peer.produced++ % SHM_SLOTS] = frame;
}

static struct shm_frame frame_for(const struct shm_qp *qp, enum shm_kind kind)
{
	return (struct shm_frame){ .kind = kind,
				   .flags = qp->core.ibv.qp_type == IBV_QPT_UC ? SHM_UNRELIABLE : 0,
				   .to_qpn = qp->core.ibv.qp_num,
				   .from_qpn = qp->core.attr.dest_qp_num };
}

static void send_sync(struct input *in, const struct shm_qp *qp)
{
	struct shm_frame frame = frame_for(qp, SHM_SYNC);

	frame.psn = qp->rx.psn;
	frame.sync = (struct shm_sync){ LID, LID, qp->core.attr.path_mtu,
					qp->core.ibv.qp_type == IBV_QPT_XRC_RECV, false };
	frame.key = host.srq_number;
	publish(in, frame, NULL, 0);
	if (frame.sync.xrc) {
		frame.kind = SHM_SELECT;
		publish(in, frame, NULL, 0);
	}
	host_pump();
}

static void send_in_chunks(struct input *in, struct shm_frame frame)
{
	bool last;

	do {
		uint32_t left = frame.length - frame.offset;

		last = frame.length <= SHM_INLINE_SIZE || !take_chance(in, 3);
		uint32_t size = last ? left : take_below(in, left + 1);

		publish(in, frame, NULL, size);
		frame.offset += size;
		if (!last && take_chance(in, 8)) {
			host_pump();
			host_act(in);
		}
	} while (!last);
}

static void send_request(struct input *in, const struct shm_qp *qp)
{
	static const enum shm_kind kinds[] = {
		SHM_WRITE,	    SHM_WRITE,	       SHM_SEND,	  SHM_SEND,
		SHM_WRITE_WITH_IMM, SHM_SEND_WITH_IMM, SHM_SEND_WITH_INV, SHM_READ,
		SHM_COMPARE_SWAP,   SHM_FETCH_ADD,     SHM_ATOMIC_WRITE,  SHM_FLUSH,
		SHM_GRANT,
	};
	struct shm_frame frame = frame_for(qp, take_from(in, kinds));
	bool message = frame.kind < SHM_READ || frame.kind == SHM_SEND_WITH_INV;
	struct aim aim = arena_aim(in, message || frame.kind == SHM_READ ? take_length(in) : 8);

	if (!qp->rx.synced && !take_chance(in, 16))
		send_sync(in, qp);
	if (frame.kind == SHM_READ && take_chance(in, 32))
		aim = arena_zone(ZONE_BULK);
	frame.flags |= take_chance(in, 2) ? SHM_STREAMING : 0;
	frame.address = aim.address;
	frame.key = frame.immediate = aim.key;
	frame.length = aim.length;
	frame.flush.length = aim.length;
	frame.flush.placement = VB_FLUSH_GLOBAL;
	if (message)
		send_in_chunks(in, frame);
	else
		publish(in, frame, NULL, 0);
}

static void send_datagram(struct input *in, const struct shm_qp *qp)
{
	static uint8_t bytes[8192];
	struct shm_frame frame = frame_for(qp, take_chance(in, 4) ? SHM_MULTICAST : SHM_DATAGRAM);

	memcpy(bytes, &host.group, sizeof(host.group));
	frame.flags = take(in, 1) & (SHM_HAS_GRH | SHM_HAS_IMMEDIATE);
	frame.key = HOST_QKEY;
	frame.length = take_length(in);
	frame.route.to_lid = frame.kind == SHM_MULTICAST ? HOST_GROUP_LID : LID;
	publish(in, frame, bytes, frame.length);
}

static void send_reply(struct input *in, struct shm_qp *qp)
{
	const struct vb_send *oldest = vb_send_oldest(&qp->core);
	struct shm_frame frame = frame_for(qp, take_chance(in, 16) ? SHM_ABORT : SHM_REPLY);

	frame.key = take_below(in, VB_FAULTS + 1);
	if (oldest) {
		frame.psn = oldest->psn;
		frame.length = MIN(oldest->length, SHM_CHUNK);
	}
	send_in_chunks(in, frame);
}

/* About the host's XRC target, or about one of the peer's, of which the host keeps a replica. */
static void send_news(struct input *in, const struct shm_qp *qp)
{
	struct shm_target_state state = { .lid = LID, .attr = qp->core.attr };
	struct shm_frame frame = frame_for(qp, SHM_TARGET);

	if (host.xrcd) {
		state.file_system = vb_xrcd_of(host.xrcd)->domain->identity.file_system;
		state.file = vb_xrcd_of(host.xrcd)->domain->identity.file;
	}
	state.state = take_below(in, IBV_QPS_ERR + 1);
	damage(in, &state, sizeof(state));
	frame.key = take_below(in, SHM_TARGET_FOLLOW + 1);
	frame.to_qpn = take_chance(in, 2) ? peer.node << SHM_INDEX_BITS : frame.to_qpn;
	frame.length = frame.key == SHM_TARGET_STATE ? sizeof(state) : 0;
	publish(in, frame, &state, frame.length);
}

static void use_cm(struct input *in)
{
	if (!peer.uses_cm)
		manager_open("127.0.0.1");
	peer.uses_cm = true;
	if (take_chance(in, 4)) {
		manager_act(in);
	} else {
		struct vb_ib_message message = manager_message(in);

		publish(in, (struct shm_frame){ .kind = SHM_CM, .length = sizeof(message) },
			&message, sizeof(message));
	}
	host_pump();
	manager_answer(in);
}

static void overhear(const struct shm_ring *ring, const struct shm_frame *frame)
{
	struct vb_ib_message message;

	if (frame->kind != SHM_CM || frame->chunk.at > SHM_DATA_SIZE - sizeof(message))
		return;
	memcpy(&message, ring->data + frame->chunk.at, sizeof(message));
	manager_overhear(&message);
}

static void consume(struct input *in, const struct shm_link *link)
{
	uint32_t waiting = MIN(link->produced - peer.consumed, SHM_SLOTS);
	uint32_t count = take_chance(in, 4) ? take_below(in, waiting + 1) : waiting;
	uint32_t refused = take_chance(in, 3) ? take_below(in, count + 1) : count;

	for (uint32_t i = 0; i < count; i++, peer.consumed++) {
		struct shm_verdict *verdict = &link->out->verdicts[peer.consumed % SHM_SLOTS];

		overhear(link->out, &link->out->frames[peer.consumed % SHM_SLOTS]);
		if (i < refused)
			continue;
		*verdict = (struct shm_verdict){ SHM_OUT_OF_SYNC, 0 };
		if (i == refused) {
			verdict->refusal = take_near(in, 1 + take_below(in, SHM_REFUSALS));
			verdict->detail = take_near(in, take_below(in, VB_FAULTS + 1));
		}
		peer.refused++;
	}
	link->out->receipt = take_near(in, receipt());
}

static void scribble(struct input *in, const struct shm_link *link)
{
	uint8_t *ring = (uint8_t *)(take_chance(in, 2) ? link->out : peer.ring);
	size_t at = take_below(in, offsetof(struct shm_ring, frames[SCRIBBLED_FRAMES]));

	ring[at] = take(in, 1);
	peer.status->attention = take(in, 1);
	peer.status->awaiting = take_chance(in, 2);
}

static void step(struct input *in, const struct shm_link *link)
{
	struct vb_qp *handle = vb_qp_of(host.qps[take_below(in, host.qp_count)].qp);
	struct shm_qp *qp = shm_qp_of(handle->xrc.target ?: handle);
	struct shm_qp *replica = shm_replica_find(peer.node << SHM_INDEX_BITS);
	unsigned int choice = take_below(in, 32);

	if (choice < 9 && handle->ibv.qp_type == IBV_QPT_UD)
		send_datagram(in, qp);
	else if (choice < 9)
		send_request(in, replica && take_chance(in, 2) ? replica : qp);
	else if (choice < 12)
		send_reply(in, qp);
	else if (choice < 17)
		consume(in, link);
	else if (choice < 27)
		host_act(in);
	else if (choice < 29)
		send_news(in, qp);
	else if (choice == 29)
		use_cm(in);
	else if (choice == 30 || !take_chance(in, 4))
		scribble(in, link);
	else
		hang_up();
}

static void run(struct input *in)
{
	peer = (typeof(peer)){ .node = shm_node->number % SHM_LAST_NODE + 1 };
	host_open();
	say_hello(in);
	host_connect(in, (struct ibv_ah_attr){ .dlid = LID, .port_num = 1 },
		     peer.node << SHM_INDEX_BITS | 1);
	while (in->size && host_link()) {
		step(in, host_link());
		if (!take_chance(in, 3))
			host_pump();
	}
	if (take_chance(in, 2))
		host_stop();
	hang_up();
	host_stop();
	if (peer.uses_cm)
		manager_close();
	host_close();
	check(!host_link());
	vb_segment_unmap(peer.ring, sizeof(*peer.ring));
	vb_segment_unmap(peer.status, sizeof(*peer.status));
}

FUZZ_TARGET("ring", start, run, GOAL_TRAFFIC);
