# Draws lines of "DEVICE NAME RATIO FIGURE" as an SVG chart of bars on a logarithmic scale.
# Of several lines with one name, the least favourable counts.

function x_of(times) {
	return LEFT + (log(times) - log(LEAST)) / (log(MOST) - log(LEAST)) * (WIDTH - LEFT - 50)
}

function label(x, y, anchor, words) {
	printf "<text x='%.0f' y='%.0f' text-anchor='%s'>%s</text>\n", x, y, anchor, words
}

BEGIN {
	WIDTH = 720; LEFT = 200; TOP = 44; ROW = 19; LEAST = 0.5; MOST = 128
	colour["ib"] = "#6b46c1"; colour["iwarp"] = "#2b7a9b"; colour["roce"] = "#c0651a"
}

{
	gain = $4 == "latency" ? 1 / $3 : $3
	if ($2 != name[rows] || gain < times[rows]) {
		rows += $2 != name[rows]
		device[rows] = $1; name[rows] = $2; times[rows] = gain
	}
}

END {
	bottom = TOP + rows * ROW
	printf "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d'", WIDTH, bottom + 30
	print " font-family='sans-serif' font-size='12'>"
	print "<rect width='100%' height='100%' fill='white'/>"
	label(WIDTH / 2, 22, "middle",
		"Times as fast as UCX: its default shared memory for ib, its TCP for iwarp and roce")
	for (tick = LEAST; tick <= MOST; tick *= 2) {
		printf "<path d='M%.0f %dV%d' stroke='%s'/>\n", x_of(tick), TOP - 4, bottom,
			tick == 1 ? "#333" : "#e4e4e4"
		label(x_of(tick), bottom + 16, "middle", tick)
	}
	for (row = 1; row <= rows; row++) {
		y = TOP + (row - 1) * ROW
		end = x_of(times[row] < LEAST ? LEAST : times[row] > MOST ? MOST : times[row])
		printf "<path d='M%.0f %dH%.1f' stroke='%s' stroke-width='13'/>\n", x_of(1), y + 8, end,
			colour[device[row]]
		label(LEFT - 8, y + 12, "end", name[row])
		label((end > x_of(1) ? end : x_of(1)) + 5, y + 12, "start",
			sprintf(times[row] < 10 ? "%.2f" : "%.0f", times[row]))
	}
	print "</svg>"
}
