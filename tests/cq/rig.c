#include "rig.h"

#include <stdio.h>
#include <stdlib.h>

struct request {
	struct vbcq_cqe cqe;
	unsigned int number;
};

struct rig rig;

static void note_message(void *context, enum vbcq_log_level level, const char *message)
{
	assert_ptr_equal(context, &rig);
	if (level == VBCQ_LOG_DEBUG) {
		rig.debugs++;
		return;
	}
	rig.errors++;
	(void)snprintf(rig.last_error, sizeof(rig.last_error), "%s", message);
}

static void note_call(struct vbcq_cqe *cqe, const struct ibv_wc *wc)
{
	struct request *request = vbcq_container_of(cqe, struct request, cqe);

	if (rig.in_callback)
		rig.in_callback();
	rig.calls[rig.call_count] = (struct call){ request->number, *wc };
	free(request);
	rig.call_count++;
}

void rig_create_qp(void)
{
	struct vbcq_qp_attr attr = { .send_cq = rig.cq, .srq = rig.srq, .cap = { DEPTH, DEPTH } };

	rig.qp = vbcq_qp_create(&mock.pd, &attr);
	assert_non_null(rig.qp);
}

void rig_open(struct vbcq_attr attr, bool srq)
{
	mock_reset();
	attr.grace_ms = attr.grace_ms ? attr.grace_ms : 1;
	attr.log = note_message;
	attr.log_context = &rig;
	rig = (struct rig){ .cq = vbcq_alloc(&mock.context, &attr) };
	assert_non_null(rig.cq);
	if (srq)
		rig.srq =
			vbcq_srq_create(&mock.pd, &(struct ibv_srq_init_attr){ .attr = { DEPTH } });
	rig_create_qp();
}

int rig_close(void **state)
{
	rig.in_callback = NULL;
	assert_ok(vbcq_qp_destroy(rig.qp, TIMEOUT_MS));
	assert_ok(vbcq_srq_destroy(rig.srq));
	assert_ok(vbcq_free(rig.cq));
	assert_int_equal(rig.call_count, rig.requests);
	rig = (struct rig){ 0 };
	return 0;
}

struct vbcq_cqe *new_request(void)
{
	struct request *request = malloc(sizeof(*request));

	*request = (struct request){ { note_call }, rig.requests++ };
	return &request->cqe;
}

void discard_request(struct vbcq_cqe *cqe)
{
	free(vbcq_container_of(cqe, struct request, cqe));
	rig.requests--;
}

static int settle(struct vbcq_cqe *cqe, int error)
{
	if (error)
		discard_request(cqe);
	return error;
}

int try_send(bool signaled)
{
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_READ,
				  .send_flags = signaled ? IBV_SEND_SIGNALED : 0 };
	struct vbcq_cqe *cqe = new_request();
	int error = vbcq_post_send(rig.qp, &wr, cqe);

	assert_int_equal(wr.send_flags, signaled ? IBV_SEND_SIGNALED : 0);
	return settle(cqe, error);
}

int try_receive(void)
{
	struct ibv_recv_wr wr = { 0 };
	struct vbcq_cqe *cqe = new_request();

	return settle(cqe, rig.srq ? vbcq_post_srq_recv(rig.srq, &wr, cqe)
				   : vbcq_post_recv(rig.qp, &wr, cqe));
}

void post(const char *kinds)
{
	for (; *kinds; kinds++)
		assert_ok(*kinds == 'r' ? try_receive() : try_send(*kinds == 's'));
}

void process(void)
{
	assert_in_range(vbcq_process(rig.cq, MOCK_MOST), 0, MOCK_MOST - 1);
}

struct vbcq_stats stats(void)
{
	struct vbcq_stats now;

	vbcq_get_stats(rig.cq, &now);
	return now;
}

const char *outcomes(void)
{
	static char text[MOCK_MOST + 1];
	unsigned int count = rig.call_count;

	for (unsigned int i = 0; i < count; i++) {
		enum ibv_wc_status status = rig.calls[i].wc.status;

		assert_int_equal(rig.calls[i].request, i);
		assert_int_equal(rig.calls[i].wc.qp_num, mock.qp.qp_num);
		text[i] = status == OK ? 'o' : status == FLUSHED ? 'f' : 'e';
	}
	text[count] = '\0';
	return text;
}
