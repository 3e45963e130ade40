/*
 * Seeded decisions. Each is a pure function of the seed and a question, so it depends neither on
 * timing nor on what else was asked. Number subjects and turns by the program's calls, never by an
 * address, a QP number or the clock.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Add at the end, so that old seeds keep their meaning. */
enum vb_chaos_topic {
	VB_CHAOS_SEND_START,
	VB_CHAOS_SEND_COMPLETION,
	VB_CHAOS_RECEIVE_COMPLETION,
	VB_CHAOS_RUBBISH,
	VB_CHAOS_ERROR_STATE,
	VB_CHAOS_CM_EVENT,
	VB_CHAOS_DRAIN_MARKER,
	VB_CHAOS_PACKET,
	VB_CHAOS_PREFETCH,
	VB_CHAOS_ENTRY_READ,
};

struct vb_chaos_question {
	enum vb_chaos_topic topic;
	uint64_t subject; /* such as the process's third QP */
	uint64_t turn;	  /* such as that QP's tenth send */
};

void vb_chaos_seed(uint64_t seed);
bool vb_chaos_is_on(void);
/* 64 even bits. */
uint64_t vb_chaos_draw(struct vb_chaos_question question);
/*
 * Zero to leave this turn alone, as always when chaos is off; otherwise some even bits. A subject's
 * first turns are picked often and later ones seldom, so short runs are shaken and long ones end.
 */
uint32_t vb_chaos_pick(struct vb_chaos_question question);
/* For a turn that is picked: `longest`, or a half, a quarter and so on down to a 128th of it. */
uint64_t vb_chaos_delay(struct vb_chaos_question question, uint64_t longest);
