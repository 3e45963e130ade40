/* The codecs, against what Linux rxe sent. */
#include <arpa/inet.h>
#include <netinet/if_ether.h>
#include <pcap.h>

#include "cm/ib_mad.h"
#include "harness/harness.h"
#include "wire/crc.h"
#include "wire/ib.h"

#define IP_SIZE 20
#define UDP_SIZE 8

static struct captured {
	uint8_t ip[IP_SIZE];
	struct vb_route route;
	uint8_t bytes[2 * KIB];
	size_t size;
	struct vb_ib_packet packet;
} packets[64];

static size_t load(const char *file)
{
	char why[PCAP_ERRBUF_SIZE];
	pcap_t *capture = pcap_open_offline(file, why);
	struct pcap_pkthdr *header;
	const u_char *frame;
	size_t count = 0;

	vb_crc_use((struct vb_crc_routines){ crc32_iscsi, crc32_gzip_refl });
	assert_non_null(capture);
	for (; pcap_next_ex(capture, &header, &frame) == 1; count++) {
		struct captured *one = &packets[count];
		const uint8_t *udp = frame + ETH_HLEN + IP_SIZE;
		uint8_t grh[VB_GRH_SIZE] = { 0 };

		assert_true(count < COUNT(packets));
		memcpy(one->ip, frame + ETH_HLEN, IP_SIZE);
		memcpy(grh + VB_GRH_SIZE - IP_SIZE, one->ip, IP_SIZE);
		assert_true(vb_grh_parse(grh, &one->route));
		one->route.source_port = vb_get_be16(udp);
		one->size = vb_get_be16(udp + 4) - UDP_SIZE;
		memcpy(one->bytes, udp + UDP_SIZE, one->size);
		assert_true(vb_ib_parse(one->bytes, one->size, &one->packet));
	}
	pcap_close(capture);
	return count;
}

static const struct vb_ib_packet *find(size_t count, uint8_t opcode, int skipped)
{
	for (size_t i = 0; i < count; i++)
		if (packets[i].packet.opcode == opcode && !skipped--)
			return &packets[i].packet;
	fail_msg("no packet has opcode %#x", opcode);
	return NULL;
}

static struct vb_ib_message find_message(size_t count, enum vb_ib_kind kind)
{
	struct vb_ib_message message = { 0 };

	for (int i = 0; message.kind != kind; i++) {
		const struct vb_ib_packet *packet = find(count, VB_IB_UD | VB_IB_SEND_ONLY, i);

		assert_true(vb_ib_mad_decode(packet->payload, packet->size, &message));
	}
	return message;
}

static const struct capture {
	const char *file;
} captures[] = {
	{ "rxe-access-nak.pcap" },  { "rxe-atomics.pcap" }, { "rxe-rc-pingpong.pcap" },
	{ "rxe-reject.pcap" },	    { "rxe-rnr-nak.pcap" }, { "rxe-rping.pcap" },
	{ "rxe-ud-pingpong.pcap" },
};

static void packets_are_rebuilt_exactly_and_their_ids_found(void **state)
{
	size_t count = load(((const struct capture *)*state)->file);
	struct vb_icrc_memo memo = { 0 };

	assert_true(count > 0);
	for (const struct captured *one = packets; one < packets + count; one++) {
		uint16_t id = vb_get_be16(one->ip + 4);
		uint8_t again[sizeof(one->bytes)];

		assert_int_equal(vb_icrc_verify(&one->route, 0, one->bytes, one->size, &memo), id);
		assert_int_equal(vb_icrc_verify(&one->route, 77, one->bytes, one->size, &memo), id);
		assert_int_equal(vb_ib_size(one->packet.opcode, one->packet.size), one->size);
		memcpy(vb_ib_build(again, &one->packet), one->packet.payload, one->packet.size);
		/* Cards set the bit for "migrated", and rxe does not. */
		again[1] &= (uint8_t)~0x40;
		vb_icrc_seal(&one->route, id, again, one->size);
		assert_memory_equal(again, one->bytes, one->size);
	}
}

static void a_wrong_bit_fits_no_id(void **state)
{
	struct vb_icrc_memo memo = { 0 };
	struct captured *one = packets;

	load("rxe-ud-pingpong.pcap");
	for (size_t bit = 0; bit < 8 * one->size; bit++) {
		one->bytes[bit / 8] ^= 1U << bit % 8;
		/* Switches may change the BTH's fifth byte. */
		assert_int_equal(vb_icrc_verify(&one->route, 0, one->bytes, one->size, &memo) >= 0,
				 bit / 8 == 4);
		one->bytes[bit / 8] ^= 1U << bit % 8;
	}
	one->route.source_port++;
	assert_int_equal(vb_icrc_verify(&one->route, 0, one->bytes, one->size, &memo), -1);
}

static void atomics_and_naks_have_their_values(void **state)
{
	size_t count = load("rxe-atomics.pcap");

	assert_int_equal(find(count, VB_IB_FETCH_ADD, 0)->swap_add, 1);
	assert_int_equal(find(count, VB_IB_COMPARE_SWAP, 0)->compare, 0x0102030405060709);
	assert_int_equal(find(count, VB_IB_COMPARE_SWAP, 0)->swap_add, 0xaabb);
	assert_int_equal(find(count, VB_IB_ATOMIC_ACKNOWLEDGE, 0)->original, 0x0102030405060708);
	assert_int_equal(find(count, VB_IB_ATOMIC_ACKNOWLEDGE, 2)->original, 0xaabb);
	assert_int_equal(find(load("rxe-access-nak.pcap"), VB_IB_ACKNOWLEDGE, 0)->syndrome,
			 VB_IB_NAK_ACCESS);
	assert_int_equal(find(load("rxe-rnr-nak.pcap"), VB_IB_ACKNOWLEDGE, 0)->syndrome &
				 VB_IB_SYNDROME_KIND,
			 VB_IB_RNR_NAK);
}

static void a_handshake_names_the_traffic_that_follows(void **state)
{
	size_t count = load("rxe-rping.pcap");
	struct vb_ib_message request = find_message(count, VB_IB_REQ);
	struct vb_ib_message reply = find_message(count, VB_IB_REP);
	const struct vb_ib_packet *read = find(count, VB_IB_READ_REQUEST, 0);

	assert_int_equal(request.port_space, RDMA_PS_TCP);
	assert_int_equal(vb_address_port(&request.destination), 7174);
	assert_int_equal(request.destination.v4.sin_addr.s_addr, inet_addr("198.18.0.2"));
	assert_int_equal(request.source.v4.sin_addr.s_addr, inet_addr("198.18.0.3"));
	assert_int_equal(request.mtu, IBV_MTU_1024);
	assert_int_equal(reply.receiver_id, request.sender_id);
	assert_int_equal(find(count, VB_IB_SEND_ONLY, 0)->qpn, reply.qpn);
	assert_int_equal(find(count, VB_IB_SEND_ONLY, 0)->psn, reply.psn);
	assert_int_equal(read->qpn, request.qpn);
	assert_int_equal(read->psn, request.psn);
	assert_int_equal(read->length, 2500);
	assert_int_equal(find_message(count, VB_IB_DREP).kind, VB_IB_DREP);
	assert_int_equal(find_message(load("rxe-reject.pcap"), VB_IB_REJ).status, 28);
}

static void messages_are_rebuilt_exactly(void **state)
{
	size_t count = load(((const struct capture *)*state)->file);

	for (const struct captured *one = packets; one < packets + count; one++) {
		uint8_t again[VB_MAD_SIZE], theirs[VB_MAD_SIZE];
		struct vb_ib_message message;

		if (one->packet.qpn != VB_MAD_QPN)
			continue;
		assert_true(vb_ib_mad_decode(one->packet.payload, one->packet.size, &message));
		vb_ib_mad_encode(again, &message, &one->route);
		memcpy(theirs, one->packet.payload, sizeof(theirs));
		/* We state neither a packet rate nor an ack delay. */
		if (message.kind == VB_IB_REQ)
			vb_mad_put(theirs, (struct vb_mad_field){ 91, 2, 6 }, 0);
		if (message.kind == VB_IB_REP)
			vb_mad_put(theirs, (struct vb_mad_field){ 26, 0, 5 }, 0);
		assert_memory_equal(again, theirs, sizeof(again));
	}
}

static void a_grh_gives_back_its_route(void **state)
{
	static const char *const hosts[] = { "::ffff:192.0.2.1", "2001:db8::1" };

	for (size_t i = 0; i < COUNT(hosts); i++) {
		struct vb_route route = { .flow_label = i * 0xabcde, 0x2c, 63 }, back;
		uint8_t grh[VB_GRH_SIZE];

		assert_int_equal(inet_pton(AF_INET6, hosts[i], &route.source), 1);
		route.destination = route.source;
		route.destination.raw[15]++;
		vb_grh_build(grh, &route, 100);
		assert_true(vb_grh_parse(grh, &back));
		assert_memory_equal(&back, &route, sizeof(route));
	}
}

/* The sanitizers see any read past the end. */
static void any_bytes_parse_within_their_size(void **state)
{
	struct vb_ib_packet packet;

	for (unsigned int start = 0; start <= UINT8_MAX; start++) {
		for (size_t size = 1; size < 64; size++) {
			uint8_t *bytes = calloc(1, size);

			bytes[0] = (uint8_t)start;
			bytes[size > 1] |= size > 1 ? size / 4 % 4 << 4 : 0;
			if (vb_ib_parse(bytes, size, &packet) && packet.traits)
				assert_true(packet.payload + packet.size + VB_ICRC_SIZE <=
					    bytes + size);
			free(bytes);
		}
	}
}

int main(void)
{
	struct CMUnitTest tests[5 + 2 * COUNT(captures)] = {
		cmocka_unit_test(a_wrong_bit_fits_no_id),
		cmocka_unit_test(atomics_and_naks_have_their_values),
		cmocka_unit_test(a_handshake_names_the_traffic_that_follows),
		cmocka_unit_test(a_grh_gives_back_its_route),
		cmocka_unit_test(any_bytes_parse_within_their_size),
	};

	for (size_t i = 0; i < COUNT(captures); i++) {
		tests[5 + 2 * i] = (struct CMUnitTest)cmocka_unit_test_prestate(
			packets_are_rebuilt_exactly_and_their_ids_found, (void *)&captures[i]);
		tests[6 + 2 * i] = (struct CMUnitTest)cmocka_unit_test_prestate(
			messages_are_rebuilt_exactly, (void *)&captures[i]);
	}
	return cmocka_run_group_tests(tests, NULL, NULL);
}
