# shellcheck shell=bash
# shellcheck disable=SC2034 # the scripts that read this file use its variables
# Single measurements. The script that reads this file takes the build folder as $1.

# shellcheck source=tools/common.sh
source "${BASH_SOURCE%/*}/../tools/common.sh"

build=$(realpath "${1:?usage: ${0##*/} BUILD}")
verbena=("$build/bin/verbena" run --fabric "bench-$$")
PATH=$build/bin:$build/tools:$PATH

declare -A unit=([latency]=us [rate]=M/s [bandwidth]=GB/s)

# Each measurement leaves its figure here, in the unit above.
result=

# set_result FIGURE BYTES MICROSECONDS MESSAGES_A_SECOND
set_result() {
	result=$(awk -v figure="$1" -v bytes="$2" -v latency="$3" -v rate="$4" 'BEGIN {
		value = figure == "latency" ? latency : figure == "rate" ? rate / 1e6 : rate * bytes / 1e9
		if (value + 0 <= 0)
			exit 1
		print value
	}') || fail "the client printed no $1"
}

# run_perftest DEVICE COMMAND...
run_perftest() {
	if [[ $1 == roce/* ]]; then
		run_client "${BASH_SOURCE%/*}/../tools/isolate" "${BASH_SOURCE%/*}/roce" "$build" \
			"${1#*/}" "${@:2}"
		return
	fi
	local command=("${verbena[@]}" --device "$1" -- "${@:2}" -F -p "$(free_port)")
	start_server "$build" "${command[@]}"
	run_client "${command[@]}" 127.0.0.1
	wait_for_server
}

# measure_perftest DEVICE FIGURE BYTES ITERATIONS COMMAND...
measure_perftest() {
	local device=$1 figure=$2 bytes=$3 options=(-n "$4") printed
	shift 4
	# The atomic tests refuse a size; theirs is always 8.
	[[ $* == *ib_atomic_* ]] || options+=(-s "$bytes")
	# --output gives the mean with more digits than the table does.
	if [[ $figure == latency ]]; then
		options+=(--output=latency)
	else
		options+=(--output=message_rate --noPeak)
	fi
	run_perftest "$device" "$@" "${options[@]}"
	printed=$(tail -n 1 "$scratch/client.log")
	set_result "$figure" "$bytes" "$printed" "${printed}e6"
}

# Prints a number with three significant digits.
rounded() {
	awk -v value="$1" 'BEGIN {
		printf "%." (value >= 100 ? 0 : value >= 10 ? 1 : value >= 1 ? 2 : 3) "f", value
	}'
}

# Prints the median, least and greatest of the numbers in $1.
summarise() {
	tr ' ' '\n' <<<"$1" | grep . | sort -g | awk '{ value[NR] = $1 } END {
		print (value[int((NR + 1) / 2)] + value[int(NR / 2) + 1]) / 2, value[1], value[NR]
	}'
}

median() {
	rounded "$(summarise "$1" | cut -d ' ' -f 1)"
}

# each_row REGEX FUNCTION: for each row whose name matches, calls
# FUNCTION NAME DEVICE FIGURE BYTES ITERATIONS COMMAND [REFERENCE]...
each_row() {
	local rows row fields
	mapfile -t rows < <(sed -e '/^#/d' -e '/^$/d' -e 's/ *| */|/g' "${BASH_SOURCE%/*}/rows")
	for row in "${rows[@]}"; do
		IFS='|' read -ra fields <<<"$row"
		if [[ ${fields[0]} =~ $1 ]]; then
			"$2" "${fields[@]}"
		fi
	done
}
