/* verbena top: the queue pairs' traffic, live. */
#include <ctype.h>
#include <curses.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/look/rates.h"
#include "os/clock.h"
#include "util/number.h"

#define WIDE 132
#define HEAD_LINES 3
#define FIRST_INTERVAL (200 * VB_MILLISECOND)

enum colour {
	RED = 1,
	CYAN,
};

struct view {
	struct vb_survey_options options;
	struct vb_rates rates;
	size_t first; /* row on the screen */
	bool by_traffic, draws_bytes;
};

struct amount {
	char text[16];
};

/* At most five characters. */
static struct amount amount(double value)
{
	static const char *const prefixes[] = { "", "k", "M", "G", "T", "P", "E" };
	struct amount shown;
	size_t step = 0;

	for (; value >= (step ? 999.5 : 9999.5) && step + 1 < vb_count_of(prefixes); step++)
		value /= 1000;
	snprintf(shown.text, sizeof(shown.text), "%.*f%s", step && value < 99.95, value,
		 prefixes[step]);
	return shown;
}

/* Takes the text over. Only plain characters are drawn, so each is one cell, and none wraps. */
static void draw(char *text, attr_t look)
{
	int room = COLS - 1 - getcurx(stdscr);

	for (const char *byte = text; *byte && room-- > 0; byte++)
		addch((isascii(*byte) && isprint(*byte) ? (chtype)*byte : '?') | look);
	free(text);
}

/* From zero to the row's own peak, with the newest on the right. */
static void draw_sparkline(const float *history, size_t samples)
{
	static const char *const blocks[] = { "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█" };
	static const char *const plain[] = { "_", ".", "-", "~", "=", "+", "*", "#" };
	const char *const *levels = strcmp(nl_langinfo(CODESET), "UTF-8") == 0 ? blocks : plain;
	size_t width = (size_t)MIN(MAX(COLS - 1 - getcurx(stdscr), 0), VB_HISTORY);
	float peak = 0;

	for (size_t age = 0; age < width; age++)
		peak = MAX(peak, history[age]);
	attron(COLOR_PAIR(CYAN));
	for (size_t age = width; age--;) {
		if (age >= samples)
			addch(' ');
		else
			addstr(levels[history[age] > 0 ? 1 + (int)(history[age] / peak * 6.5F)
						       : 0]);
	}
	attroff(COLOR_PAIR(CYAN));
}

#define NAMES "%7s %-12.12s %8s %-5s "
#define PLACE "%-3.3s %-8.8s %-21.21s "
#define RATE "%6s %6s "
#define QUEUES "%5s %5s %5s %3s "

static void draw_titles(const struct view *view)
{
	move(HEAD_LINES - 1, 0);
	draw(vb_format(NAMES, "PID", "PROGRAM", "QP", "STATE"), A_REVERSE);
	draw(COLS >= WIDE ? vb_format(PLACE RATE RATE, "", "DEVICE", "PEER", "OUT/s", "B/s", "IN/s",
				      "B/s")
			  : vb_format(RATE, "MSG/s", "B/s"),
	     A_REVERSE);
	draw(vb_format(QUEUES "%-*s", "SENDS", "RECVS", "RETRY", "ERR", COLS,
		       view->draws_bytes ? "B/s" : "MSG/s"),
	     A_REVERSE);
}

static struct amount outstanding(const json_t *qp, const char *queue)
{
	return amount((double)vb_number_at(json_object_get(qp, queue), "outstanding"));
}

static void draw_row(const struct view *view, const struct vb_row *row)
{
	const json_t *qp = row->qp;
	bool stopped = json_is_true(json_object_get(row->process, "stopped"));
	attr_t look = vb_number_at(qp, "errors") ? COLOR_PAIR(RED) : stopped ? A_DIM : A_NORMAL;
	char pid[24], number[24], *peer = vb_peer_text(qp);

	snprintf(pid, sizeof(pid), "%lld", vb_number_at(row->process, "pid"));
	snprintf(number, sizeof(number), "%#llx", vb_number_at(qp, "number"));
	draw(vb_format(NAMES, pid, vb_text_at(row->process, "name"), number,
		       vb_text_at(qp, "state")),
	     look);
	if (COLS >= WIDE)
		draw(vb_format(PLACE RATE RATE, vb_text_at(qp, "type"), vb_text_at(qp, "device"),
			       peer, amount(row->rates[VB_REQUESTS_OUT]).text,
			       amount(row->rates[VB_BYTES_OUT]).text,
			       amount(row->rates[VB_REQUESTS_IN]).text,
			       amount(row->rates[VB_BYTES_IN]).text),
		     look);
	else
		draw(vb_format(RATE, amount(row->requests[0]).text, amount(row->bytes[0]).text),
		     look);
	draw(vb_format(QUEUES, outstanding(qp, "sends").text, outstanding(qp, "receives").text,
		       amount((double)vb_number_at(qp, "retries")).text,
		       amount((double)vb_number_at(qp, "errors")).text),
	     look);
	if (stopped)
		draw(vb_format("stopped"), look);
	else
		draw_sparkline(view->draws_bytes ? row->bytes : row->requests, row->samples);
	free(peer);
}

/* Returns the line after it. */
static int draw_error(int line, const char *error)
{
	const int indent = 8, width = COLS - 1 - indent;

	for (; *error && width > 0 && line < LINES - 1; line++) {
		int length = (int)strnlen(error, (size_t)width);
		const char *space = error[length] ? memrchr(error, ' ', (size_t)length) : NULL;

		length = space ? (int)(space - error) + 1 : length;
		move(line, indent);
		draw(vb_format("%.*s", length, error), COLOR_PAIR(RED));
		error += length;
	}
	return line;
}

static void draw_summary(const struct view *view)
{
	const struct vb_rates *rates = &view->rates;
	double requests = 0, bytes = 0;

	for (const struct vb_row *row = rates->rows; row < rates->rows + rates->count; row++) {
		requests += row->rates[VB_REQUESTS_OUT];
		bytes += row->rates[VB_BYTES_OUT];
	}
	move(0, 0);
	draw(view->options.all ? vb_format("All fabrics")
			       : vb_format("Fabric %s", view->options.fabric),
	     A_BOLD);
	move(1, 0);
	draw(vb_format("Processes: %zu   QPs: %zu   Messages/s: %s   Bytes/s: %s",
		       json_array_size(json_object_get(rates->survey, "processes")), rates->count,
		       amount(requests).text, amount(bytes).text),
	     A_NORMAL);
}

static void draw_screen(struct view *view)
{
	size_t count = view->rates.count, at;
	int line = HEAD_LINES;

	vb_rates_sort(&view->rates, view->by_traffic);
	view->first = MIN(view->first, count ? count - 1 : 0);
	erase();
	draw_summary(view);
	draw_titles(view);
	for (at = view->first; at < count && line < LINES - 1; at++) {
		const struct vb_row *row = &view->rates.rows[at];

		move(line++, 0);
		draw_row(view, row);
		line = draw_error(line,
				  json_string_value(json_object_get(row->qp, "first_error")) ?: "");
	}
	if (!count && !move(line, 0))
		draw(vb_format("No queue pairs yet. `verbena ls` says more."), A_NORMAL);
	move(LINES - 1, 0);
	draw(vb_format("q quit   s sort by %s   b draw %s   up/down scroll   %zu-%zu of %zu",
		       view->by_traffic ? "PID" : "traffic",
		       view->draws_bytes ? "messages" : "bytes", view->first + !!count, at, count),
	     A_DIM);
	refresh();
}

/* Returns false to quit. */
static bool obey(struct view *view, int key)
{
	size_t step = key == KEY_UP || key == KEY_DOWN ? 1 : (size_t)MAX(LINES - HEAD_LINES - 1, 1);

	if (key == KEY_UP || key == KEY_PPAGE)
		view->first -= MIN(view->first, step);
	else if (key == KEY_DOWN || key == KEY_NPAGE)
		view->first += step;
	view->by_traffic ^= key == 's' || key == 'S';
	view->draws_bytes ^= key == 'b' || key == 'B';
	/* A terminal that has gone would give no key, at once and for ever. */
	return key != 'q' && key != 'Q' && poll(&(struct pollfd){ STDIN_FILENO, 0, 0 }, 1, 0) != 1;
}

static SCREEN *open_screen(void)
{
	if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
		vb_die(VB_EXIT_USAGE, "top needs a terminal; for scripts, use: verbena ls --json");
	setlocale(LC_CTYPE, "");
	SCREEN *screen = newterm(NULL, stdout, stdin);

	if (!screen)
		vb_die(VB_EXIT_FAILURE, "TERM names no terminal that this system knows");
	cbreak();
	noecho();
	keypad(stdscr, true);
	curs_set(0);
	start_color();
	use_default_colors();
	init_pair(RED, COLOR_RED, -1);
	init_pair(CYAN, COLOR_CYAN, -1);
	return screen;
}

void vb_top(const struct vb_survey_options *options)
{
	struct view view = { .options = *options, .by_traffic = true };
	uint64_t due = 0;
	SCREEN *screen = open_screen();

	do {
		if (vb_now() >= due) {
			vb_rates_update(&view.rates, &view.options);
			due = vb_now() + (due ? (uint64_t)(view.options.interval * VB_SECOND)
					      : FIRST_INTERVAL);
		}
		draw_screen(&view);
		uint64_t now = vb_now();

		timeout(now < due ? (int)((due - now) / VB_MILLISECOND) + 1 : 0);
	} while (obey(&view, getch()));
	endwin();
	delscreen(screen);
	vb_rates_free(&view.rates);
}
