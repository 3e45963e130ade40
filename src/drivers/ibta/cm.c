/* Carries the connection manager's messages, as datagrams between the queue pairs numbered 1. */
#include <errno.h>
#include <stdlib.h>

#include "cm/ib_mad.h"
#include "core/ah.h"
#include "drivers/ibta/driver.h"

#define MOST_MAIL 4096
#define HOP_LIMIT 64
#define IDS_PER_BLOCK (1U << IBTA_ID_SHIFT)

/* A message waits for a timer, because it may arrive in the middle of the manager's own work. */
struct letter {
	struct vb_list entry;
	struct vb_route route;
	struct vb_ib_message message;
};

struct vb_qp *ibta_cm_find_qp(struct vb_device *device, uint32_t number)
{
	struct ibta_qp *qp = ibta_qp_find(ibta_node_of(device->driver), number);

	return qp && qp->core.device == device ? &qp->core : NULL;
}

uint32_t ibta_cm_make_id(const struct vb_ib_path *path, uint32_t random)
{
	return ibta_node_of(path->device->driver)->block << IBTA_ID_SHIFT | random % IDS_PER_BLOCK;
}

/* All but the MTU. */
static int address_path(struct vb_ib_path *path)
{
	path->local_gid = vb_address_to_gid(&path->local);
	int index = vb_gid_find(path->device, &path->local_gid);

	if (index < 0)
		return -EADDRNOTAVAIL;
	path->address = (struct ibv_ah_attr){
		.grh = { .dgid = vb_address_to_gid(&path->remote),
			 .sgid_index = (uint8_t)index,
			 .hop_limit = HOP_LIMIT },
		.is_global = 1,
		.port_num = VB_PORT,
	};
	return ibta_check_address(path->device, &path->address);
}

int ibta_cm_find_path(struct vb_ib_path *path)
{
	int error = address_path(path);
	struct vb_reach reach;

	if (error)
		return error;
	struct ibta_path way = ibta_path_to(path->device, &path->address);

	error = ibta_path_measure(&way, &reach);
	path->mtu = MIN(ibta_mtu_within(reach.largest_frame), path->device->port.active_mtu);
	return error;
}

int ibta_cm_send(struct vb_ib_path *path, const struct vb_ib_message *message)
{
	struct ibta_path way = ibta_path_to(path->device, &path->address);
	struct ibta_node *node = way.channel->node;
	const struct vb_ib_packet packet = {
		.opcode = VB_IB_UD | VB_IB_SEND_ONLY,
		.pkey = VB_DEFAULT_PKEY,
		.qpn = VB_MAD_QPN,
		.psn = node->mad_psn++,
		.qkey = VB_MAD_QKEY,
		.source_qpn = VB_MAD_QPN,
		.size = VB_MAD_SIZE,
	};
	/* The id may be gone before it could repeat these, and the peer would wait for ever. */
	bool farewell = message->kind == VB_IB_REJ || message->kind == VB_IB_DREQ;

	for (int copies = farewell ? ibta_copies_of_last_word() : 1; copies; copies--) {
		vb_ib_mad_encode(ibta_packet_begin(&way, &packet), message, &way.route);
		ibta_packet_add(&node->batch);
		ibta_batch_flush(node);
	}
	return 0;
}

static void read_letter(const struct ibta_node *node, const struct letter *letter)
{
	const struct vb_ib_message *message = &letter->message;
	struct vb_ib_path path = { .local = vb_address_from_gid(&letter->route.destination, 0),
				   .remote = vb_address_from_gid(&letter->route.source, 0) };

	/*
	 * A process that does not use the manager still turns requests away. And an answer takes
	 * the link that the message came by, whichever has its address.
	 */
	path.device = vb_cm_find_device(node->driver->verbs.cm, &path.local, &path.remote);
	if (!path.device || path.device->driver != node->device->driver)
		path.device = node->device;
	if (address_path(&path))
		return;
	path.mtu = path.device->port.active_mtu;
	vb_ib_receive(&path, message);
	if (message->sender_id && (message->kind == VB_IB_REQ || message->kind == VB_IB_REP))
		node->driver->watch(&letter->route.source, message->sender_id >> IBTA_ID_SHIFT);
}

static void read_mail(struct vb_timer *timer)
{
	struct ibta_node *node = vb_container_of(timer, struct ibta_node, mail_timer);

	/* Reading takes in no packets, so no letter comes meanwhile. */
	vb_list_each(letter, &node->mail, struct letter, entry)
		read_letter(node, letter);
	ibta_mail_discard(node);
}

void ibta_mad_arrives(struct ibta_node *node, const struct vb_route *route,
		      const struct vb_ib_packet *packet)
{
	struct letter letter = { .route = *route }, *kept;

	if (packet->opcode != (VB_IB_UD | VB_IB_SEND_ONLY) ||
	    !vb_ib_mad_decode(packet->payload, packet->size, &letter.message)) {
		ibta_drop(node, IBTA_DROP_MALFORMED);
	} else if (packet->qkey != VB_MAD_QKEY) {
		ibta_drop(node, IBTA_DROP_QKEY);
	} else if (node->mail_count == MOST_MAIL || !(kept = malloc(sizeof(*kept)))) {
		ibta_drop(node, IBTA_DROP_OVERLOAD);
	} else {
		*kept = letter;
		vb_list_append(&node->mail, &kept->entry);
		if (!node->mail_count++)
			vb_timer_start(&node->mail_timer, 0, read_mail);
	}
}

void ibta_mail_discard(struct ibta_node *node)
{
	vb_timer_stop(&node->mail_timer);
	vb_list_each(letter, &node->mail, struct letter, entry)
		free(letter);
	vb_list_init(&node->mail);
	node->mail_count = 0;
}

void ibta_link_loses(const struct ibta_driver *driver, const union ibv_gid *host, uint32_t block)
{
	struct vb_device *devices;

	/* What it said last still counts, on each link that this manager serves. */
	vb_progress(VB_PASS_THOROUGH);
	for (int i = 0, count = vb_devices(&devices); i < count; i++) {
		struct ibta_node *node = ibta_node_of(devices[i].driver);

		if (node && devices[i].driver->cm == &driver->cm)
			read_mail(&node->mail_timer);
	}
	vb_ib_ids_lost(&driver->cm, host, block << IBTA_ID_SHIFT, IDS_PER_BLOCK);
}
