/* What a link reads in a frame, which has at least a BTH, to find the process that it is for. */
#pragma once

#include "cm/ib_message.h"
#include "drivers/ibta/link.h"
#include "wire/ib.h"
#include "wire/mad.h"

#define IBTA_MAD_AT (VB_BTH_SIZE + VB_DETH_SIZE)

/* Whether it is a connection manager's request, which names a service and no process. */
static inline bool ibta_is_request(const struct vb_frame *frame, uint32_t *service)
{
	if (vb_get_be24(frame->bytes + VB_BTH_QPN_AT) != VB_MAD_QPN ||
	    frame->size < IBTA_MAD_AT + VB_MAD_SIZE)
		return false;
	const uint8_t *mad = frame->bytes + IBTA_MAD_AT;
	uint16_t kind = vb_get_be16(mad + VB_MAD_ATTRIBUTE_AT);

	*service = vb_get_be32(mad + VB_MAD_SERVICE_AT);
	return kind == VB_IB_REQ || kind == VB_IB_SIDR_REQ;
}

/* The block that any other frame names. One that is too short to say gives `otherwise`. */
static inline uint32_t ibta_addressee(const struct vb_frame *frame, uint32_t otherwise)
{
	uint32_t qpn = vb_get_be24(frame->bytes + VB_BTH_QPN_AT);

	if (qpn != VB_MAD_QPN)
		return qpn >> IBTA_INDEX_BITS;
	if (frame->size < IBTA_MAD_AT + VB_MAD_SIZE)
		return otherwise;
	const uint8_t *mad = frame->bytes + IBTA_MAD_AT;
	bool is_first = vb_get_be16(mad + VB_MAD_ATTRIBUTE_AT) == VB_IB_SIDR_REP;

	return vb_get_be32(mad + (is_first ? VB_MAD_FIRST_ID_AT : VB_MAD_SECOND_ID_AT)) >>
	       IBTA_ID_SHIFT;
}

/* Adds a frame of any size to the capture, behind RoCEv2's IP and UDP headers. */
void ibta_frame_show(const struct vb_route *route, uint16_t ip_id, const struct vb_frame *frame);
