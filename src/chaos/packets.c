/*
 * Request packets that are lost or overtaken. Only a reliable requester sends them again, so only
 * its packets are touched. Acks never are: a target that is about to exit could not repeat one.
 */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "chaos/chaos.h"
#include "core/log.h"

#define LATENESS (200 * VB_MICROSECOND)

static void discard_late_packet(struct vb_shadow *shadow)
{
	vb_timer_stop(&shadow->packet_timer);
	free(shadow->late_packet);
	shadow->late_packet = NULL;
}

static void deliver(struct vb_timer *timer)
{
	struct vb_shadow *shadow = vb_container_of(timer, struct vb_shadow, packet_timer);
	void *bytes = shadow->late_packet;

	shadow->late_packet = NULL;
	shadow->qp->driver->take_late_packet(shadow->qp, bytes, shadow->late_size);
	free(bytes);
}

static bool intercepts(struct vb_qp *qp, const struct vb_request_packet *packet)
{
	struct vb_shadow *shadow = vb_shadow_of(qp);

	/* Its second coming always gets through. */
	if (!shadow || packet->place + 1 == shadow->packets_judged)
		return false;
	shadow->packets_judged = packet->place + 1;
	uint32_t bits = vb_chaos_pick(
		(struct vb_chaos_question){ VB_CHAOS_PACKET, shadow->ordinal, packet->place });
	bool lost = bits % 2 && packet->retry_is_free;

	if (!bits)
		return false;
	vb_log_debug("chaos: qp%" PRIu64 ": packet %u is %s", shadow->ordinal, packet->place + 1,
		     lost ? "lost" : "late");
	if (lost)
		return true;
	/* A copy of any earlier one has been taken by now. */
	discard_late_packet(shadow);
	shadow->late_packet = malloc(packet->size);
	if (!shadow->late_packet)
		return false;
	memcpy(shadow->late_packet, packet->bytes, packet->size);
	shadow->late_size = packet->size;
	vb_timer_start(&shadow->packet_timer, LATENESS, deliver);
	return true;
}

static void reset(struct vb_shadow *shadow)
{
	if (shadow) {
		discard_late_packet(shadow);
		shadow->packets_judged = 0;
	}
}

static void dying(enum vb_object_kind kind, void *handle)
{
	reset(vb_shadow_ending(kind, handle));
}

static void moved(struct vb_qp *qp, enum ibv_qp_state from)
{
	if (qp->state == IBV_QPS_RESET)
		reset(vb_shadow_of(qp));
}

struct vb_observer vb_packet_observer = { .dying = dying,
					  .moved = moved,
					  .intercepts = intercepts };
