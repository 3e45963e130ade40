/* verbena ls: each process's objects, as tables or as JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/look/survey.h"
#include "util/number.h"

#define MOST_COLUMNS 10

/* Takes the text over. Whatever a program wrote stays text. */
static void print(char *text)
{
	vb_make_printable(text);
	fputs(text, stdout);
	free(text);
}

static void print_words(const json_t *words)
{
	vb_json_each(word, words)
		print(vb_format("%s%s", word_at ? " " : "", json_string_value(word)));
}

static char *queue_text(const json_t *queue, const char *count)
{
	return vb_format("%lld/%lld", vb_number_at(queue, count), vb_number_at(queue, "depth"));
}

/* Each of these returns a row, with tabs between its cells. */

static char *device_row(const json_t *device)
{
	long long lid = vb_number_at(device, "lid");
	bool is_link = json_is_string(json_object_get(device, "driver"));

	return vb_format("%s\t%s\t%s\t%s%.0lld\t%s", vb_text_at(device, "name"),
			 vb_text_at(device, "kind"), vb_text_at(device, "guid"), lid ? "" : "-",
			 lid, vb_text_at(device, is_link ? "driver" : "interface"));
}

static char *qp_row(const json_t *qp)
{
	const json_t *sends = json_object_get(qp, "sends");
	char *peer = vb_peer_text(qp), *slots = queue_text(sends, "slots_used");
	char *receives = queue_text(json_object_get(qp, "receives"), "outstanding");
	char *row = vb_format(
		"%#llx\t%s\t%s\t%s\t%s\t%lld\t%s\t%s%s\t%lld,%lld\t%lld",
		vb_number_at(qp, "number"), vb_text_at(qp, "device"), vb_text_at(qp, "type"),
		vb_text_at(qp, "state"), peer, vb_number_at(sends, "outstanding"), slots, receives,
		json_is_null(json_object_get(qp, "srq")) ? "" : " SRQ", vb_number_at(qp, "send_cq"),
		vb_number_at(qp, "receive_cq"), vb_number_at(qp, "retries"));

	free(peer);
	free(slots);
	free(receives);
	return row;
}

static char *cq_row(const json_t *cq)
{
	return vb_format("%lld\t%s\t%lld/%lld%s\t%s", vb_number_at(cq, "number"),
			 vb_text_at(cq, "device"), vb_number_at(cq, "unpolled"),
			 vb_number_at(cq, "depth"),
			 json_is_true(json_object_get(cq, "overrun")) ? " overrun" : "",
			 vb_text_at(cq, "armed"));
}

static char *srq_row(const json_t *srq)
{
	char *receives = queue_text(json_object_get(srq, "receives"), "outstanding");
	char *row = vb_format("%lld\t%s\t%s\t%lld", vb_number_at(srq, "number"),
			      vb_text_at(srq, "device"), receives, vb_number_at(srq, "limit"));

	free(receives);
	return row;
}

static char *region_row(const json_t *region)
{
	char *rights = NULL, *row;

	vb_json_each(right, json_object_get(region, "access"))
		vb_append(&rights, ",", json_string_value(right));
	row = vb_format("%s\t%s\t%s\t%lld\t%s", vb_text_at(region, "key"),
			vb_text_at(region, "device"), vb_text_at(region, "address"),
			vb_number_at(region, "length"), rights ?: "-");
	free(rights);
	return row;
}

static char *listener_row(const json_t *listener)
{
	return vb_format("%s\t%lld\t%s\t%s\t%lld/%lld", vb_text_at(listener, "address"),
			 vb_number_at(listener, "port"), vb_text_at(listener, "port_space"),
			 vb_text_at(listener, "device"), vb_number_at(listener, "waiting"),
			 vb_number_at(listener, "backlog"));
}

static const struct table {
	const char *list, *titles;
	char *(*row)(const json_t *item);
} tables[] = {
	{ "devices", "DEVICE\tKIND\tGUID\tLID\tINTERFACE", device_row },
	{ "qps", "QP\tDEVICE\tTYPE\tSTATE\tPEER\tSENDS\tSLOTS\tRECVS\tCQS\tRETRIES", qp_row },
	{ "cqs", "CQ\tDEVICE\tUNPOLLED\tARMED", cq_row },
	{ "srqs", "SRQ\tDEVICE\tRECVS\tLIMIT", srq_row },
	{ "regions", "REGION\tDEVICE\tADDRESS\tLENGTH\tACCESS", region_row },
	{ "listeners", "LISTENER\tPORT\tSPACE\tDEVICE\tWAITING", listener_row },
};

/* Takes the row over, and widens the columns for it or prints it. */
static void lay_out(char *row, int widths[MOST_COLUMNS], bool prints)
{
	char *rest = row;

	for (int *width = widths; rest && width < widths + MOST_COLUMNS; width++) {
		const char *cell = strsep(&rest, "\t");

		*width = MAX(*width, (int)strlen(cell));
		if (prints)
			print(vb_format("%s%-*s", width == widths ? "  " : " ", rest ? *width : 0,
					cell));
	}
	if (prints)
		putchar('\n');
	free(row);
}

static void print_table(const struct table *table, const json_t *items)
{
	int widths[MOST_COLUMNS] = { 0 };

	for (int prints = false; prints <= true && json_array_size(items); prints++) {
		lay_out(vb_format("%s", table->titles), widths, prints);
		vb_json_each(item, items) {
			lay_out(table->row(item), widths, prints);
			if (!prints || !json_is_string(json_object_get(item, "first_error")))
				continue;
			print(vb_format("    error: %s", vb_text_at(item, "first_error")));
			putchar('\n');
		}
	}
}

static void print_process(const json_t *process, bool with_fabric)
{
	print(vb_pid_text(process));
	print(vb_format(
		"%s%s%s: ", json_is_true(json_object_get(process, "stopped")) ? " (stopped)" : "",
		with_fabric ? " on " : "", with_fabric ? vb_text_at(process, "fabric") : ""));
	print_words(json_object_get(process, "command"));
	putchar('\n');
	for (const struct table *table = tables; table < tables + vb_count_of(tables); table++)
		print_table(table, json_object_get(process, table->list));
}

static void print_survey(const json_t *survey, bool all)
{
	const json_t *processes = json_object_get(survey, "processes");
	size_t elsewhere = json_array_size(json_object_get(survey, "elsewhere"));
	long long silent = vb_number_at(survey, "silent");

	vb_json_each(process, processes) {
		if (process_at)
			putchar('\n');
		print_process(process, all);
	}
	if (!json_array_size(processes) && !silent) {
		print(all ? vb_format("No process has a device open.")
			  : vb_format("No process has a device open on the fabric '%s'.",
				      vb_text_at(survey, "fabric")));
		putchar('\n');
	}
	if (silent)
		printf("Processes in other containers that are stopped or do not answer: %lld. "
		       "Run this there.\n",
		       silent);
	if (elsewhere)
		printf("Processes on other fabrics: %zu. --all shows them.\n", elsewhere);
	vb_json_each(pid, json_object_get(survey, "other_builds"))
		printf("Process %lld runs another build of Verbena; use that build's command.\n",
		       json_integer_value(pid));
}

void vb_ls(const struct vb_survey_options *options)
{
	json_t *survey = vb_survey(options);

	if (options->json) {
		json_dumpf(survey, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
		putchar('\n');
	} else {
		print_survey(survey, options->all);
	}
	json_decref(survey);
}
