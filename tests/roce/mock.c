#include "mock.h"

#include <arpa/inet.h>

#include "wire/crc.h"

static union ibv_gid gid_of(struct in_addr address)
{
	union ibv_gid gid = { .raw = { [10] = 0xff, 0xff } };

	memcpy(gid.raw + 12, &address, sizeof(address));
	return gid;
}

static struct sockaddr_in port_at(const char *host)
{
	return (struct sockaddr_in){ AF_INET, htons(VB_ROCE_PORT), { inet_addr(host) } };
}

static void mock_close(void *object)
{
	close(((struct mock *)object)->socket);
	free(object);
}

struct mock *mock_open(const char *host)
{
	struct sockaddr_in own = port_at(host);
	struct mock *mock = calloc(1, sizeof(*mock));
	const int never_fragment = IP_PMTUDISC_DO, linux_default_limit = 212992;

	vb_crc_use((struct vb_crc_routines){ crc32_iscsi, crc32_gzip_refl });
	mock->socket = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	defer(mock_close, mock);
	assert_ok(setsockopt(mock->socket, IPPROTO_IP, IP_MTU_DISCOVER, &never_fragment,
			     sizeof(int)));
	assert_ok(
		setsockopt(mock->socket, SOL_SOCKET, SO_RCVBUF, &linux_default_limit, sizeof(int)));
	assert_ok(bind(mock->socket, (struct sockaddr *)&own, sizeof(own)));
	mock->route =
		(struct vb_route){ gid_of(own.sin_addr), gid_of(port_at("127.0.0.1").sin_addr),
				   .source_port = VB_ROCE_PORT };
	return mock;
}

struct mock *mock_connect(const struct setup *setup)
{
	struct mock *mock = mock_open("127.0.0.9");
	struct end *end = mock->end = end_open(setup);

	end->self.psn = MOCK_PSN;
	end->remote = (struct card){ .gid = mock->route.source, .qpn = MOCK_QPN, .psn = MOCK_PSN };
	bring_up(end, IBV_QPS_RTS);
	return mock;
}

void mock_build(struct mock *mock, struct vb_ib_packet packet)
{
	unsigned int seed = packet.psn;

	packet.psn += MOCK_PSN;
	packet.qpn = packet.qpn ? packet.qpn : mock->end->self.qpn;
	packet.pkey = packet.pkey ? packet.pkey : 0xffff;
	mock->size = vb_ib_size(packet.opcode, packet.size);
	fill(vb_ib_build(mock->bytes, &packet), packet.size, seed);
	mock_seal(mock);
}

void mock_seal(struct mock *mock)
{
	vb_icrc_seal(&mock->route, 0, mock->bytes, mock->size);
}

void mock_emit(const struct mock *mock)
{
	struct sockaddr_in to = port_at("127.0.0.1");

	assert_int_equal(sendto(mock->socket, mock->bytes, mock->size, 0, (struct sockaddr *)&to,
				sizeof(to)),
			 mock->size);
}

void mock_send(struct mock *mock, struct vb_ib_packet packet)
{
	mock_build(mock, packet);
	mock_emit(mock);
}

void mock_ack(struct mock *mock, uint32_t psn, uint8_t syndrome)
{
	mock_send(mock, PACKET(VB_IB_ACKNOWLEDGE, .psn = psn, .syndrome = syndrome));
}

struct vb_ib_packet write_of(const struct mock *mock, uint32_t psn, uint32_t size)
{
	return PACKET(VB_IB_WRITE_ONLY, .ack_request = true, .psn = psn, .size = size,
		      .length = size, .key = mock->end->mr->rkey,
		      .address = (uintptr_t)mock->end->buf);
}

struct vb_ib_packet mock_next(struct mock *mock)
{
	struct vb_icrc_memo memo = { 0 };
	struct sockaddr_in from = { 0 };
	socklen_t from_size = sizeof(from);
	struct vb_ib_packet packet;

	assert_true(readable(mock->socket, DEADLINE_MS));
	mock->size = (size_t)recvfrom(mock->socket, mock->bytes, sizeof(mock->bytes), 0,
				      (struct sockaddr *)&from, &from_size);

	struct vb_route route = { mock->route.destination, mock->route.source,
				  .source_port = ntohs(from.sin_port) };

	assert_true(vb_ib_parse(mock->bytes, mock->size, &packet));
	assert_true(vb_icrc_verify(&route, 0, mock->bytes, mock->size, &memo) >= 0);
	packet.psn = (packet.psn - MOCK_PSN) & VB_PSN_MASK;
	return packet;
}

struct vb_ib_packet mock_expect(struct mock *mock, uint8_t opcode, uint32_t psn)
{
	struct vb_ib_packet packet = mock_next(mock);

	assert_int_equal(packet.opcode, opcode);
	assert_int_equal(packet.psn, psn);
	assert_int_equal(packet.qpn, MOCK_QPN);
	return packet;
}

void mock_expect_ack(struct mock *mock, uint32_t psn, uint8_t syndrome)
{
	assert_int_equal(mock_expect(mock, VB_IB_ACKNOWLEDGE, psn).syndrome, syndrome);
}
