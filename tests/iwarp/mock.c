#include "mock.h"

#include <netinet/tcp.h>

#include "wire/crc.h"

static void close_mock(void *object)
{
	struct mock *mock = object;

	close(mock->socket);
	free(mock);
}

static struct mock *mock_new(int socket)
{
	struct mock *mock = calloc(1, sizeof(*mock));

	assert_true(socket >= 0);
	mock->socket = socket;
	defer(close_mock, mock);
	assert_ok(setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	vb_crc_use((struct vb_crc_routines){ crc32_iscsi, crc32_gzip_refl });
	return mock;
}

struct mock *mock_dial(struct rdma_cm_id *listener)
{
	union address address = address_of("127.0.0.1", rdma_get_src_port(listener));
	struct mock *mock = mock_new(socket(AF_INET, SOCK_STREAM, 0));

	assert_ok(connect(mock->socket, &address.any, sizeof(address.v4)));
	return mock;
}

void mock_be_accepted(struct mock *mock, struct rdma_cm_id *listener, const struct setup *setup)
{
	struct end *end = mock->end = end_new(setup);

	end->cm_channel = rdma_create_event_channel();
	end->id = expect_cm(listener, CONNECT_REQUEST).event.id;
	assert_ok(rdma_migrate_id(end->id, end->cm_channel));
	end_populate(end, end->id->verbs);
	assert_ok(rdma_accept(end->id, PARAM(.responder_resources = 4, .initiator_depth = 4)));
	mock_read_start(mock, VB_MPA_REPLY);
	mock->crc = mock->heard.crc;
}

struct mock *mock_connect(bool crc, const struct setup *setup)
{
	struct rdma_cm_id *listener = new_listener();
	struct mock *mock = mock_dial(listener);

	mock_send_start(mock, START(.crc = crc));
	mock_be_accepted(mock, listener, setup);
	assert_int_equal(mock->crc, crc);
	mock_add(mock, SEGMENT(VB_RDMAP_WRITE));
	mock_flush(mock);
	expect_cm(mock->end->id, ESTABLISHED);
	return mock;
}

struct mock *mock_be_called(struct rdma_conn_param *param)
{
	union address address = address_of("127.0.0.1", 0);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(address.v4);
	struct end *end = end_new(DEFAULTS);

	assert_ok(bind(listener, &address.any, size));
	assert_ok(listen(listener, 1));
	assert_ok(getsockname(listener, &address.any, &size));
	end->cm_channel = rdma_create_event_channel();
	assert_ok(rdma_create_id(end->cm_channel, &end->id, NULL, RDMA_PS_TCP));
	assert_ok(try_resolve(end->id, "127.0.0.1", address.v4.sin_port));
	expect_cm(end->id, ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(end->id, DEADLINE_MS));
	expect_cm(end->id, ROUTE_RESOLVED);
	end_populate(end, end->id->verbs);
	assert_ok(rdma_connect(end->id, param));
	assert_true(readable(listener, DEADLINE_MS));

	struct mock *mock = mock_new(accept(listener, NULL, NULL));

	close(listener);
	mock->end = end;
	mock_read_start(mock, VB_MPA_REQUEST);
	return mock;
}

void mock_write(struct mock *mock, const void *bytes, size_t size)
{
	assert_int_equal(send(mock->socket, bytes, size, MSG_NOSIGNAL), size);
}

static void read_input(struct mock *mock, size_t at, size_t size)
{
	assert_true(readable(mock->socket, DEADLINE_MS));
	assert_int_equal(recv(mock->socket, mock->input + at, size, MSG_WAITALL), size);
}

void mock_send_start(struct mock *mock, const struct vb_mpa_start *start)
{
	uint8_t frame[VB_MPA_START_MAX];

	mock_write(mock, frame, vb_mpa_start_put(frame, start));
}

void mock_read_start(struct mock *mock, enum vb_mpa_kind kind)
{
	int missing;

	for (size_t size = 0; (missing = vb_mpa_start_get(mock->input, size, kind, &mock->heard));
	     size += missing) {
		assert_true(missing > 0);
		read_input(mock, size, missing);
	}
}

void mock_reseal(struct mock *mock, uint32_t ulpdu_size)
{
	mock->size =
		mock->newest + vb_fpdu_seal(mock->output + mock->newest, ulpdu_size, mock->crc);
}

uint8_t *mock_add(struct mock *mock, struct vb_segment segment)
{
	uint8_t *ulpdu = mock->output + mock->size + VB_FPDU_PREFIX;
	uint32_t *messages = &mock->messages[vb_rdmap_queue(segment.opcode)];

	assert_true(mock->size + VB_FPDU_MAX <= sizeof(mock->output));
	if (!vb_rdmap_is_tagged(segment.opcode) && !segment.msn) {
		segment.msn = *messages + 1;
		*messages += segment.last;
	}

	uint8_t *payload = vb_segment_put(ulpdu, &segment);

	if (segment.payload)
		memcpy(payload, segment.payload, segment.size);
	else
		fill(payload, segment.size, 1);
	mock->newest = mock->size;
	mock_reseal(mock, payload + segment.size - ulpdu);
	return ulpdu;
}

uint8_t *mock_add_read(struct mock *mock, struct vb_read_request request)
{
	uint8_t payload[VB_READ_REQUEST_SIZE];

	vb_read_request_put(payload, &request);
	return mock_add(
		mock, SEGMENT(VB_RDMAP_READ_REQUEST, .payload = payload, .size = sizeof(payload)));
}

uint8_t *mock_add_atomic(struct mock *mock, struct vb_atomic_request request)
{
	uint8_t payload[VB_ATOMIC_REQUEST_SIZE];

	vb_atomic_request_put(payload, &request);
	return mock_add(mock, SEGMENT(VB_RDMAP_ATOMIC_REQUEST, .payload = payload,
				      .size = sizeof(payload)));
}

void mock_flush(struct mock *mock)
{
	mock_write(mock, mock->output, mock->size);
	mock->size = 0;
}

struct vb_segment mock_read(struct mock *mock)
{
	struct vb_segment segment;

	read_input(mock, 0, VB_FPDU_PREFIX);

	uint32_t size = vb_fpdu_ulpdu_size(mock->input);

	assert_true(size <= VB_ULPDU_MAX);
	read_input(mock, VB_FPDU_PREFIX, vb_fpdu_size(size) - VB_FPDU_PREFIX);
	if (mock->crc)
		assert_true(vb_fpdu_crc_holds(mock->input));
	assert_int_equal(vb_segment_get(mock->input + VB_FPDU_PREFIX, size, &segment), 0);
	return segment;
}

void mock_expect_end(struct mock *mock)
{
	char byte;

	assert_true(readable(mock->socket, DEADLINE_MS));
	assert_true(recv(mock->socket, &byte, 1, 0) <= 0);
}

struct vb_terminate mock_read_terminate(struct mock *mock)
{
	struct vb_segment segment;

	do
		segment = mock_read(mock);
	while (segment.opcode != VB_RDMAP_TERMINATE);
	assert_int_equal(segment.msn, 1);
	assert_true(segment.last);
	mock_expect_end(mock);
	return vb_terminate_get(segment.payload, segment.size);
}
