/* The codecs, against what Linux siw sent and what the RFCs print. */
#include <netinet/if_ether.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <pcap.h>

#include "harness/harness.h"
#include "wire/crc.h"
#include "wire/mpa.h"
#include "wire/rdmap.h"

/* One direction of a capture's one connection. */
struct flow {
	uint8_t bytes[16 * KIB];
	size_t size, at;
	struct vb_mpa_start start;
};

static struct flow flows[2]; /* by vb_mpa_kind: the client's first */

/* The captures lost and repeated nothing. */
static void load(const char *file)
{
	char why[PCAP_ERRBUF_SIZE];
	pcap_t *capture = pcap_open_offline(file, why);
	struct pcap_pkthdr *header;
	const u_char *packet;
	int client_port = -1;

	assert_non_null(capture);
	memset(flows, 0, sizeof(flows));
	while (pcap_next_ex(capture, &header, &packet) == 1) {
		struct iphdr ip;
		struct tcphdr tcp;

		memcpy(&ip, packet + ETH_HLEN, sizeof(ip));
		memcpy(&tcp, packet + ETH_HLEN + sizeof(ip), sizeof(tcp));
		if (client_port < 0)
			client_port = tcp.source;

		struct flow *flow = &flows[tcp.source != client_port];
		size_t headers = sizeof(ip) + 4 * (size_t)tcp.doff,
		       size = ntohs(ip.tot_len) - headers;

		assert_true(flow->size + size <= sizeof(flow->bytes));
		memcpy(flow->bytes + flow->size, packet + ETH_HLEN + headers, size);
		flow->size += size;
	}
	pcap_close(capture);
}

/* Reads the frame a byte at a time, and checks that writing it gives the same bytes. */
static void read_start(struct flow *flow, enum vb_mpa_kind kind)
{
	uint8_t again[VB_MPA_START_MAX];
	int missing;

	while ((missing = vb_mpa_start_get(flow->bytes, flow->at, kind, &flow->start))) {
		assert_in_range(missing, 1, flow->size - flow->at);
		flow->at++;
	}
	assert_int_equal(vb_mpa_start_put(again, &flow->start), flow->at);
	assert_memory_equal(again, flow->bytes, flow->at);
}

static void open_capture(const char *file)
{
	load(file);
	read_start(&flows[VB_MPA_REQUEST], VB_MPA_REQUEST);
	read_start(&flows[VB_MPA_REPLY], VB_MPA_REPLY);
}

static struct vb_segment next_segment(struct flow *flow)
{
	const uint8_t *fpdu = flow->bytes + flow->at;
	uint32_t size = vb_fpdu_ulpdu_size(fpdu);
	struct vb_segment segment;
	uint8_t again[2 * KIB];

	flow->at += vb_fpdu_size(size);
	assert_true(flow->at <= flow->size && vb_fpdu_size(size) <= sizeof(again));
	assert_int_equal(vb_segment_get(fpdu + VB_FPDU_PREFIX, size, &segment), VB_TERM_NONE);

	uint8_t *payload = vb_segment_put(again + VB_FPDU_PREFIX, &segment);

	memcpy(payload, segment.payload, segment.size);
	if (segment.opcode == VB_RDMAP_READ_REQUEST) {
		struct vb_read_request request = vb_read_request_get(segment.payload);

		memset(payload, 0, segment.size);
		vb_read_request_put(payload, &request);
	}
	assert_int_equal(vb_fpdu_seal(again, size, flow->start.crc), vb_fpdu_size(size));
	assert_memory_equal(again, fpdu, flow->start.crc ? vb_fpdu_size(size) : size + 2);
	if (flow->start.crc)
		assert_true(vb_fpdu_crc_holds(fpdu));
	return segment;
}

static const struct capture {
	const char *name;
	uint8_t revision;
	bool crc, peer_to_peer;
	/* Each side's messages, as opcodes, and the bytes in all its tagged ones. */
	const char *messages[2];
	size_t tagged_bytes;
} captures[] = {
	{ "siw-rping.pcap", 2, false, false, { "323323", "13031303" }, 5000 },
	{ "siw-rping-crc.pcap", 2, true, false, { "323323", "13031303" }, 5002 },
	{ "siw-rping-p2p.pcap", 2, false, true, { "0323", "1303" }, 64 },
	{ "siw-mpa1.pcap", 1, false, false, { "3", "3" }, 0 },
};

static void siw_traffic_reads_and_is_written_alike(void **state)
{
	const struct capture *row = *state;

	open_capture(row->name);
	for (int side = 0; side < 2; side++) {
		struct flow *flow = &flows[side];
		uint32_t ended[VB_QUEUES] = { 0 };
		size_t count = 0, tagged_bytes = 0;
		char messages[16] = "";

		assert_int_equal(flow->start.revision, row->revision);
		assert_int_equal(flow->start.enhanced, row->revision == 2);
		assert_int_equal(flow->start.crc, row->crc);
		assert_int_equal(flow->start.peer_to_peer, row->peer_to_peer);
		assert_int_equal(flow->start.rtr & VB_MPA_RTR_WRITE,
				 row->peer_to_peer ? VB_MPA_RTR_WRITE : 0);
		assert_int_equal(flow->start.ird, row->revision == 2 ? 1 : VB_MPA_ANY_DEPTH);
		while (flow->at < flow->size && count < sizeof(messages) - 1) {
			struct vb_segment segment = next_segment(flow);

			if (vb_rdmap_is_tagged(segment.opcode))
				tagged_bytes += segment.size;
			else
				assert_int_equal(segment.msn,
						 ++ended[vb_rdmap_queue(segment.opcode)]);
			if (segment.last)
				messages[count++] = (char)('0' + segment.opcode);
		}
		assert_string_equal(messages, row->messages[side]);
		assert_int_equal(tagged_bytes, row->tagged_bytes);
	}
}

static void siw_rejection_has_private_data(void **state)
{
	open_capture("siw-reject.pcap");
	assert_false(flows[VB_MPA_REQUEST].start.reject);
	assert_true(flows[VB_MPA_REPLY].start.reject);
	assert_int_not_equal(flows[VB_MPA_REPLY].start.private_size, 0);
	assert_int_equal(flows[VB_MPA_REPLY].at, flows[VB_MPA_REPLY].size);
}

static void siw_terminate_is_understood_and_ours_is_the_rfcs(void **state)
{
	struct vb_segment request, answer;
	uint8_t ours[VB_TERMINATE_MAX];

	open_capture("siw-terminate.pcap");
	do
		request = next_segment(&flows[VB_MPA_REQUEST]);
	while (request.opcode != VB_RDMAP_READ_REQUEST);
	do
		answer = next_segment(&flows[VB_MPA_REPLY]);
	while (answer.opcode != VB_RDMAP_TERMINATE);

	struct vb_terminate theirs = vb_terminate_get(answer.payload, answer.size);
	struct vb_terminate terminate = { VB_TERM_BOUNDS, request.payload - VB_UNTAGGED_HEADER,
					  VB_UNTAGGED_HEADER + request.size };

	assert_int_equal(theirs.error, VB_TERM_BOUNDS);
	assert_true(vb_terminate_blames(&theirs, VB_QUEUE_REQUEST, request.msn));
	assert_int_equal(vb_terminate_put(ours, &terminate), sizeof(ours));
	assert_memory_equal(ours, "\x01\x01\xe0\x00\x00\x2e", 6);
	assert_memory_equal(ours + 6, terminate.culprit, terminate.culprit_size);
	assert_int_equal(vb_terminate_get(ours, sizeof(ours)).error, VB_TERM_BOUNDS);
}

/* RFC 7306, figures 4 and 6. */
static void atomics_have_the_rfcs_layout(void **state)
{
	const struct vb_atomic_request request = { VB_ATOMIC_COMPARE_SWAP, 1, 3, 4, 5, 6, 7, 8 };
	const uint8_t expected[VB_ATOMIC_REQUEST_SIZE] = {
		[3] = 2, [7] = 1, [11] = 3, [19] = 4, [27] = 5, [35] = 6, [43] = 7, [51] = 8
	};
	struct vb_segment segment = { VB_RDMAP_ATOMIC_RESPONSE, .last = true, .msn = 5 };
	uint8_t bytes[VB_ATOMIC_REQUEST_SIZE];

	vb_atomic_request_put(bytes, &request);
	assert_memory_equal(bytes, expected, sizeof(expected));
	vb_atomic_response_put(vb_segment_put(bytes, &segment),
			       (struct vb_atomic_response){ 6, 7 });
	assert_memory_equal(bytes,
			    "\x41\x4b\0\0\0\0\0\0\0\3\0\0\0\5\0\0\0\0"
			    "\0\0\0\6\0\0\0\0\0\0\0\7",
			    VB_UNTAGGED_HEADER + VB_ATOMIC_RESPONSE_SIZE);
}

static void longest_ulpdu_fits_a_tcp_segment(void **state)
{
	for (uint32_t segment = 536; segment < 66000; segment++) {
		uint32_t longest = vb_mpa_longest_ulpdu(segment);

		assert_true(vb_fpdu_size(longest) <= segment);
		assert_true(longest == VB_ULPDU_MAX || vb_fpdu_size(longest + 1) > segment);
	}
}

/* Each is in a block of exactly its size, for the sanitizer to watch. */
static void random_bytes_are_read_within_their_bounds(void **state)
{
	unsigned int seed = 1, accepted = 0;

	for (int round = 0; round < 50000; round++) {
		uint32_t size = rand_r(&seed) % 80;
		uint8_t *bytes = malloc(size + !size), quoted[VB_TERMINATE_MAX];
		struct vb_terminate terminate = { VB_TERM_RIGHTS, bytes, size };
		struct vb_segment segment;

		for (uint32_t i = 0; i < size; i++)
			bytes[i] = i < 2 ? (rand_r(&seed) & 0x8f) | 0x40 : rand_r(&seed) % 8 / 7;
		if (!vb_segment_get(bytes, size, &segment)) {
			assert_ptr_equal(segment.payload + segment.size, bytes + size);
			accepted++;
		}
		assert_in_range(vb_terminate_put(quoted, &terminate), 4, sizeof(quoted));
		terminate = vb_terminate_get(bytes, size);
		assert_true(terminate.culprit_size <= size);
		free(bytes);
	}
	assert_in_range(accepted, 100, 49000);
}

int main(void)
{
	struct CMUnitTest tests[COUNT(captures) + 5] = {
		cmocka_unit_test(siw_rejection_has_private_data),
		cmocka_unit_test(siw_terminate_is_understood_and_ours_is_the_rfcs),
		cmocka_unit_test(atomics_have_the_rfcs_layout),
		cmocka_unit_test(longest_ulpdu_fits_a_tcp_segment),
		cmocka_unit_test(random_bytes_are_read_within_their_bounds),
	};

	for (size_t i = 0; i < COUNT(captures); i++)
		tests[COUNT(tests) - 1 - i] =
			(struct CMUnitTest){ captures[i].name,
					     siw_traffic_reads_and_is_written_alike,
					     .initial_state = (void *)&captures[i] };
	vb_crc_use((struct vb_crc_routines){ crc32_iscsi, crc32_gzip_refl });
	return cmocka_run_group_tests(tests, NULL, NULL);
}
