# shellcheck shell=bash
# What the test and benchmark scripts share: a scratch folder, and a server with its client.

set -euo pipefail
export LC_ALL=C
unset VERBENA_DEVICE VERBENA_IDS VERBENA_FABRIC VERBENA_MPA VERBENA_QUIET VERBENA_DEBUG
unset VERBENA_CAPTURE VERBENA_TRACE

readonly TIME_LIMIT=${TIME_LIMIT:-60} # seconds, for each program

scratch=$(mktemp -d)
server_pid=

clean_up() {
	[[ -z $server_pid ]] || stop_server
	rm -rf "$scratch"
}
trap clean_up EXIT

# Ends the script with a message and what the programs last printed.
fail() {
	local log
	for log in "$scratch"/*.log; do
		[[ ! -s $log ]] || { echo "--- ${log##*/}" && tail -n 40 "$log" | cut -c -160; }
	done >&2
	echo "${0##*/}: $*" >&2
	exit 1
}

# Copies the product from build folder $1 to $2, where any user can run it.
copy_build() {
	mkdir -p "$2/tools"
	cp -R "$1/bin" "$1/lib" "$2"
	cp "$1/tools/forbid-process-vm" "$1/tools/libannounce-listen.so" "$2/tools"
	chmod -R a+rX "$scratch"
}

# The words that run a command as an ordinary user, if we are not one already.
as_user=()
# shellcheck disable=SC2034 # for the scripts that read this file
((EUID != 0)) || as_user=(setpriv --reuid=65534 --regid=65534 --clear-groups)

# Prints a port that no TCP socket has, below the range that the kernel hands out.
free_port() {
	local port
	while port=$((20000 + RANDOM % 12000)); do
		grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || break
	done
	echo "$port"
}

# start_server BUILD COMMAND...: returns once the server listens.
start_server() {
	local announcer=$scratch/libannounce-listen.so
	# A copy, because the path of the build may hold a space, which LD_PRELOAD cannot.
	[[ -e $announcer ]] || install -m 644 "$1/tools/libannounce-listen.so" "$announcer"
	[[ -p $scratch/ready ]] || mkfifo "$scratch/ready"
	shift
	timeout -k 2 "$TIME_LIMIT" env LD_PRELOAD="$announcer" ANNOUNCE_FD=3 \
		ASAN_OPTIONS="verify_asan_link_order=0:${ASAN_OPTIONS-}" "$@" \
		>"$scratch/server.log" 2>&1 3>"$scratch/ready" &
	server_pid=$!
	read -r <"$scratch/ready" || fail "the server ended before it listened: $*"
}

# client_gives STATUS COMMAND...
client_gives() {
	local status=0
	timeout -k 2 "$TIME_LIMIT" "${@:2}" >"$scratch/client.log" 2>&1 || status=$?
	((status == $1)) || fail "the client ended with status $status, not $1: ${*:2}"
}

run_client() {
	client_gives 0 "$@"
}

wait_for_server() {
	local status=0
	wait "$server_pid" || status=$?
	server_pid=
	((status == 0)) || fail "the server ended with status $status"
}

stop_server() {
	kill "$server_pid" 2>/dev/null || true
	wait "$server_pid" || true
	# To be stopped is no failure of the server's.
	sed -i '/^verbena: the run failed under --chaos/d' "$scratch/server.log"
	server_pid=
}

# expect SIDE REGEX [COUNT]: that many lines of the side's output match, or at least one.
expect() {
	local found
	found=$(grep -Ec -e "$2" "$scratch/$1.log") || true
	if ((found == 0 || found != ${3:-found})); then
		fail "$found lines of the $1's output match '$2'${3:+, not $3}"
	fi
}

# outcome STATUS PATTERN COMMAND...: the command gives that status, and output that fits the pattern.
outcome() {
	local status=0 output
	output=$("${@:3}" 2>&1) || status=$?
	# shellcheck disable=SC2053 # a pattern
	[[ $status == "$1" && $output == $2 ]] ||
		fail "${*:3} gave status $status and '$output', not $1 and '$2'"
}

# Calls every function whose name starts with test_.
run_tests() {
	local test
	for test in $(compgen -A function test_); do
		echo "$test"
		"$test"
	done
}
