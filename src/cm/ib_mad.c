#include "cm/ib_mad.h"

#include "wire/bytes.h"

#define PERMISSIVE_LID 0xffff
#define IP_HEADER_SIZE 36 /* rdma_cm's own, at the start of a request's private data */
#define REQ_GIDS_AT (VB_MAD_BODY_AT + 56)

/* A member of the message, or with a size of zero a constant. */
struct field {
	struct vb_mad_field place;
	uint8_t size;
	uint16_t offset_or_value;
};

#define FIELD(member, byte, bit, bits)                                                             \
	{                                                                                          \
		{ byte, bit, bits }, sizeof(((struct vb_ib_message *)NULL)->member),               \
			offsetof(struct vb_ib_message, member)                                     \
	}
#define CONSTANT(value, byte, bit, bits)                                                           \
	{                                                                                          \
		{ byte, bit, bits }, 0, value                                                      \
	}
#define IDS FIELD(sender_id, 0, 0, 32), FIELD(receiver_id, 4, 0, 32)
#define FIELDS(...)                                                                                \
	(const struct field[])                                                                     \
	{                                                                                          \
		__VA_ARGS__, CONSTANT(0, 0, 0, 0)                                                  \
	}

static const struct layout {
	uint8_t data_at;    /* private data runs from here to the end */
	uint8_t service_at; /* zero if it has no service id */
	bool has_ip_header;
	const struct field *fields;
} layouts[] = {
	[VB_IB_REQ] = { 140, 8, true,
			FIELDS(FIELD(sender_id, 0, 0, 32), FIELD(guid, 16, 0, 64),
			       FIELD(qpn, 32, 0, 24), FIELD(responder_resources, 35, 0, 8),
			       FIELD(initiator_depth, 39, 0, 8), FIELD(cm_timeout, 43, 0, 5),
			       FIELD(unreliable, 43, 5, 2), FIELD(flow_control, 43, 7, 1),
			       FIELD(psn, 44, 0, 24), FIELD(cm_timeout, 47, 0, 5),
			       FIELD(retry_count, 47, 5, 3), CONSTANT(VB_DEFAULT_PKEY, 48, 0, 16),
			       FIELD(mtu, 50, 0, 4), FIELD(rnr_retry_count, 50, 5, 3),
			       FIELD(cm_retries, 51, 0, 4), FIELD(srq, 51, 4, 1),
			       CONSTANT(PERMISSIVE_LID, 52, 0, 16),
			       CONSTANT(PERMISSIVE_LID, 54, 0, 16), FIELD(flow_label, 88, 0, 20),
			       FIELD(traffic_class, 92, 0, 8), FIELD(hop_limit, 93, 0, 8),
			       FIELD(ack_timeout, 95, 0, 5)) },
	[VB_IB_MRA] = { 10, 0, false,
			FIELDS(IDS, FIELD(subject, 8, 0, 2), FIELD(cm_timeout, 9, 0, 5)) },
	[VB_IB_REJ] = { 84, 0, false,
			FIELDS(IDS, FIELD(subject, 8, 0, 2), FIELD(status, 10, 0, 16)) },
	[VB_IB_REP] = { 36, 0, false,
			FIELDS(IDS, FIELD(qpn, 12, 0, 24), FIELD(psn, 20, 0, 24),
			       FIELD(responder_resources, 24, 0, 8),
			       FIELD(initiator_depth, 25, 0, 8), FIELD(flow_control, 26, 7, 1),
			       FIELD(rnr_retry_count, 27, 0, 3), FIELD(srq, 27, 3, 1),
			       FIELD(guid, 28, 0, 64)) },
	[VB_IB_RTU] = { 8, 0, false, FIELDS(IDS) },
	[VB_IB_DREQ] = { 12, 0, false, FIELDS(IDS, FIELD(qpn, 8, 0, 24)) },
	[VB_IB_DREP] = { 8, 0, false, FIELDS(IDS) },
	[VB_IB_SIDR_REQ] = { 16, 8, true,
			     FIELDS(FIELD(sender_id, 0, 0, 32),
				    CONSTANT(VB_DEFAULT_PKEY, 4, 0, 16)) },
	[VB_IB_SIDR_REP] = { 96, 12, false,
			     FIELDS(FIELD(receiver_id, 0, 0, 32), FIELD(status, 4, 0, 8),
				    FIELD(qpn, 8, 0, 24), FIELD(qkey, 20, 0, 32)) },
};

static const struct vb_mad_field rejection_info_size = { 9, 0, 7 }, rejection_info = { 12, 0, 64 };

static uint64_t load(const struct vb_ib_message *message, const struct field *field)
{
	const void *member = (const char *)message + field->offset_or_value;

	switch (field->size) {
	case sizeof(uint8_t):
		return *(const uint8_t *)member;
	case sizeof(uint16_t):
		return *(const uint16_t *)member;
	case sizeof(uint32_t):
		return *(const uint32_t *)member;
	case sizeof(uint64_t):
		return *(const uint64_t *)member;
	default:
		return field->offset_or_value;
	}
}

static void store(struct vb_ib_message *message, const struct field *field, uint64_t value)
{
	if (!field->size)
		return;
	void *member = (char *)message + field->offset_or_value;

	if (field->size == sizeof(uint8_t))
		*(uint8_t *)member = (uint8_t)value;
	else if (field->size == sizeof(uint16_t))
		*(uint16_t *)member = (uint16_t)value;
	else if (field->size == sizeof(uint32_t))
		*(uint32_t *)member = (uint32_t)value;
	else
		*(uint64_t *)member = value;
}

/* An IPv4 address is the last four of sixteen bytes, after zeros. */
static void put_address(uint8_t *at, const union vb_address *address)
{
	if (address->any.sa_family == AF_INET)
		memcpy(at + 12, &address->v4.sin_addr, sizeof(address->v4.sin_addr));
	else
		memcpy(at, &address->v6.sin6_addr, sizeof(address->v6.sin6_addr));
}

static void get_address(const uint8_t *at, unsigned int version, union vb_address *address)
{
	address->any.sa_family = version == 4 ? AF_INET : AF_INET6;
	if (version == 4)
		memcpy(&address->v4.sin_addr, at + 12, sizeof(address->v4.sin_addr));
	else
		memcpy(&address->v6.sin6_addr, at, sizeof(address->v6.sin6_addr));
}

static void put_ip_header(uint8_t *at, const struct vb_ib_message *message)
{
	at[1] = message->source.any.sa_family == AF_INET ? 4 << 4 : 6 << 4;
	vb_put_be16(at + 2, vb_address_port(&message->source));
	put_address(at + 4, &message->source);
	put_address(at + 20, &message->destination);
}

/* A request that is not rdma_cm's is left with no addresses, and so finds no listener. */
static void get_ip_header(const uint8_t *at, struct vb_ib_message *message)
{
	unsigned int version = at[1] >> 4;

	if (at[0] || (version != 4 && version != 6))
		return;
	get_address(at + 4, version, &message->source);
	get_address(at + 20, version, &message->destination);
	vb_address_set_port(&message->source, vb_get_be16(at + 2));
}

static size_t data_start(const struct layout *layout)
{
	return VB_MAD_BODY_AT + layout->data_at + (layout->has_ip_header ? IP_HEADER_SIZE : 0U);
}

static size_t data_size(const struct layout *layout)
{
	return MIN(VB_MAD_SIZE - data_start(layout), VB_IB_DATA_MAX);
}

void vb_ib_mad_encode(uint8_t mad[VB_MAD_SIZE], const struct vb_ib_message *message,
		      const struct vb_route *route)
{
	const struct layout *layout = &layouts[message->kind];
	uint8_t *body = mad + VB_MAD_BODY_AT;

	vb_mad_start(mad, message->kind, message->transaction);
	for (const struct field *field = layout->fields; field->place.bits; field++)
		vb_mad_put(mad, field->place, load(message, field));
	if (layout->service_at)
		vb_put_be64(body + layout->service_at,
			    (uint64_t)message->port_space << 16 |
				    vb_address_port(&message->destination));
	if (layout->has_ip_header)
		put_ip_header(body + layout->data_at, message);
	if (message->kind == VB_IB_REQ) {
		memcpy(mad + REQ_GIDS_AT, &route->source, sizeof(route->source));
		memcpy(mad + REQ_GIDS_AT + sizeof(route->source), &route->destination,
		       sizeof(route->destination));
	}
	/* Linux finds a request that is withdrawn by its sender's GUID. */
	if (message->kind == VB_IB_REJ && !message->receiver_id) {
		vb_mad_put(mad, rejection_info_size, sizeof(message->guid));
		vb_mad_put(mad, rejection_info, message->guid);
	}
	memcpy(mad + data_start(layout), message->data, data_size(layout));
}

bool vb_ib_mad_decode(const uint8_t *mad, size_t size, struct vb_ib_message *message)
{
	uint16_t kind = vb_mad_is_cm(mad, size) ? vb_get_be16(mad + VB_MAD_ATTRIBUTE_AT) : 0;

	if (kind >= vb_count_of(layouts) || !layouts[kind].fields)
		return false;
	const struct layout *layout = &layouts[kind];
	const uint8_t *body = mad + VB_MAD_BODY_AT;

	memset(message, 0, sizeof(*message));
	message->kind = kind;
	message->transaction = vb_get_be64(mad + VB_MAD_TRANSACTION_AT);
	for (const struct field *field = layout->fields; field->place.bits; field++)
		store(message, field, vb_mad_get(mad, field->place));
	if (layout->has_ip_header)
		get_ip_header(body + layout->data_at, message);
	if (layout->service_at) {
		uint64_t service = vb_get_be64(body + layout->service_at);

		message->port_space = service >> 32 ? 0 : (uint16_t)(service >> 16);
		vb_address_set_port(&message->destination, (uint16_t)service);
	}
	memcpy(message->data, mad + data_start(layout), data_size(layout));
	return true;
}
