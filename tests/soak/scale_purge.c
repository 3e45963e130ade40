/* SIZE steps on a crowded CQ whose queue pairs keep being reset, checked against a plain list. */
#include "soak.h"

#define QPS 40
#define CQ_SIZE 255

struct model {
	struct end *end;
	struct ibv_qp *qps[QPS];
	struct ibv_wc waiting[CQ_SIZE];
	int count;
	uint64_t posted;
};

static void destroy(void *qp)
{
	assert_ok(ibv_destroy_qp(qp));
}

static void reset(struct model *model, struct ibv_qp *qp)
{
	int kept = 0;

	move_to(&(struct end){ .qp = qp }, IBV_QPS_RESET);
	move_to(&(struct end){ .qp = qp }, IBV_QPS_ERR);
	for (int i = 0; i < model->count; i++)
		if (model->waiting[i].qp_num != qp->qp_num)
			model->waiting[kept++] = model->waiting[i];
	model->count = kept;
}

static void flush_one(struct model *model, struct ibv_qp *qp)
{
	if (model->count == CQ_SIZE)
		return;
	post_recv(&(struct end){ .qp = qp }, .id = ++model->posted, .local = model->end->mr);
	model->waiting[model->count++] =
		(struct ibv_wc){ .wr_id = model->posted, .qp_num = qp->qp_num };
}

static void poll_some(struct model *model, int most)
{
	struct ibv_wc wc[CQ_SIZE];
	int count = ibv_poll_cq(model->end->recv_cq, most, wc);

	assert_int_equal(count, most < model->count ? most : model->count);
	for (int i = 0; i < count; i++) {
		assert_int_equal(wc[i].wr_id, model->waiting[i].wr_id);
		assert_int_equal(wc[i].qp_num, model->waiting[i].qp_num);
	}
	model->count -= count;
	memmove(model->waiting, model->waiting + count, model->count * sizeof(*wc));
}

static void the_others_keep_their_order_and_get_the_room(void **state)
{
	require(PROMPT_ERRORS);
	struct model model = { end_open(SETUP(.depth = CQ_SIZE)) };
	struct ibv_qp_init_attr init = qp_init_attr(model.end);
	struct dice dice = dice_for(0);

	for (int i = 0; i < QPS; i++) {
		model.qps[i] = ibv_create_qp(model.end->pd, &init);
		assert_non_null(model.qps[i]);
		defer(destroy, model.qps[i]);
		reset(&model, model.qps[i]);
	}
	for (unsigned long step = 0; step < soak_size; step++) {
		struct ibv_qp *qp = model.qps[roll(&dice, QPS)];
		uint32_t choice = roll(&dice, 1000);

		if (choice < 930)
			flush_one(&model, qp);
		else if (choice < 985)
			reset(&model, qp);
		else if (choice < 999)
			poll_some(&model, (int)roll_scale(&dice, CQ_SIZE));
		else
			assert_ok(ibv_resize_cq(model.end->recv_cq, CQ_SIZE));
	}
}

RUN_SOAK(TEST(the_others_keep_their_order_and_get_the_room))
