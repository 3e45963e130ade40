#include "cli/look/rates.h"

#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "os/clock.h"
#include "util/number.h"

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static const char *const counters[VB_RATES] = { "requests_out", "bytes_out", "requests_in",
						"bytes_in" };

static int compare_numbers(const json_t *a, const json_t *b, const char *key)
{
	return COMPARE(vb_number_at(a, key), vb_number_at(b, key));
}

static int by_identity(const void *first, const void *second)
{
	const struct vb_row *a = first, *b = second;
	int order = compare_numbers(a->process, b->process, "pid");

	order = order ?: compare_numbers(a->qp, b->qp, "number");
	return order ?: strcmp(vb_text_at(a->qp, "device"), vb_text_at(b->qp, "device"));
}

static int by_interest(const void *first, const void *second)
{
	const struct vb_row *a = first, *b = second;
	int order = COMPARE(!vb_number_at(a->qp, "errors"), !vb_number_at(b->qp, "errors"));

	/* Rates that are alike count as equal, so that their rows keep still. */
	order = order
			?: COMPARE(__builtin_clzll((uint64_t)a->requests[0] | 1) / 3,
				   __builtin_clzll((uint64_t)b->requests[0] | 1) / 3);
	return order ?: by_identity(a, b);
}

void vb_rates_sort(struct vb_rates *rates, bool by_traffic)
{
	if (rates->count)
		qsort(rates->rows, rates->count, sizeof(*rates->rows),
		      by_traffic ? by_interest : by_identity);
}

static double growth(enum vb_rate rate, long long now, long long before)
{
	/* That counter has 32 bits, and starts again at RESET. */
	if (rate == VB_REQUESTS_OUT && !vb_before((uint32_t)now, (uint32_t)before))
		return (uint32_t)(now - before);
	return (double)(now >= before ? now - before : now);
}

static void follow(struct vb_row *row, const struct vb_row *old, double seconds)
{
	for (enum vb_rate rate = 0; rate < VB_RATES; rate++)
		row->rates[rate] = growth(rate, vb_number_at(row->qp, counters[rate]),
					  vb_number_at(old->qp, counters[rate])) /
				   seconds;
	memcpy(row->requests + 1, old->requests, sizeof(row->requests) - sizeof(float));
	memcpy(row->bytes + 1, old->bytes, sizeof(row->bytes) - sizeof(float));
	row->requests[0] = (float)(row->rates[VB_REQUESTS_OUT] + row->rates[VB_REQUESTS_IN]);
	row->bytes[0] = (float)(row->rates[VB_BYTES_OUT] + row->rates[VB_BYTES_IN]);
	row->samples = MIN(old->samples + 1, VB_HISTORY);
}

void vb_rates_update(struct vb_rates *rates, const struct vb_survey_options *options)
{
	struct vb_rates new = { .survey = vb_survey(options), .time = vb_now() };
	const json_t *processes = json_object_get(new.survey, "processes");
	size_t total = 0;

	vb_json_each(process, processes)
		total += json_array_size(json_object_get(process, "qps"));
	new.rows = calloc(total + 1, sizeof(*new.rows));
	if (!new.rows)
		vb_die(VB_EXIT_FAILURE, "out of memory");
	vb_rates_sort(rates, false);
	vb_json_each(process, processes) {
		vb_json_each(qp, json_object_get(process, "qps")) {
			struct vb_row *row = &new.rows[new.count++];

			row->process = process;
			row->qp = qp;
			const struct vb_row *old = rates->count
							   ? bsearch(row, rates->rows, rates->count,
								     sizeof(*row), by_identity)
							   : NULL;

			if (old)
				follow(row, old, (double)(new.time - rates->time) / VB_SECOND);
		}
	}
	vb_rates_free(rates);
	*rates = new;
}

void vb_rates_free(struct vb_rates *rates)
{
	json_decref(rates->survey);
	free(rates->rows);
}
