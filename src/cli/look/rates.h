/* What `top` shows of each queue pair: the differences between surveys. */
#pragma once

#include "cli/look/survey.h"

#define VB_HISTORY 256

enum vb_rate {
	VB_REQUESTS_OUT,
	VB_BYTES_OUT,
	VB_REQUESTS_IN,
	VB_BYTES_IN,
	VB_RATES,
};

struct vb_row {
	const json_t *process, *qp;
	double rates[VB_RATES]; /* in a second */
	/* Both directions together, newest first. */
	float requests[VB_HISTORY], bytes[VB_HISTORY];
	size_t samples;
};

/* Starts as zeros. */
struct vb_rates {
	json_t *survey;
	uint64_t time;
	struct vb_row *rows;
	size_t count;
};

void vb_rates_update(struct vb_rates *rates, const struct vb_survey_options *options);
/* Failed ones first and then the busiest, or else by process and number. */
void vb_rates_sort(struct vb_rates *rates, bool by_traffic);
void vb_rates_free(struct vb_rates *rates);
