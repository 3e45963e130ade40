# shellcheck shell=bash
# shellcheck disable=SC2034 # the scripts that read this file use its variables
# Servers and clients on either side of a kernel-peer rig. The reader takes the build folder as $1.

TIME_LIMIT=${TIME_LIMIT:-120}
# shellcheck source=tools/common.sh
source "${BASH_SOURCE%/*}/../../tools/common.sh"

((EUID == 0)) || fail "the virtual machine and its network need root"
rig=$(realpath "${BASH_SOURCE%/*}/kernel-peer")
export KERNEL_PEER_NAME=${KERNEL_PEER_NAME:-verbena-$$}
trap 'clean_up; "$rig" down' EXIT

# The guest sees the scratch folder, read-only.
build=$scratch/build
copy_build "${1:?usage: ${0##*/} BUILD}" "$build"

# Where a program runs: "verbena" on the host, or "kernel" or "verbena-in-guest" in the guest.
server_side=kernel client_side=verbena
verbena_options=()
port=20000

boot() {
	"$rig" down
	"$rig" up "$1"
	"$rig" host ip address add fd00:198:18::1/64 dev br0 nodad
	"$rig" guest ip address add fd00:198:18::2/64 dev eth0 nodad
}

# server_address 4|6
server_address() {
	local prefix=198.18.0. number=2
	[[ $1 == 4 ]] || prefix=fd00:198:18::
	[[ $server_side != verbena ]] || number=1
	echo "$prefix$number"
}

# command_on SIDE [VARIABLE=VALUE]...: sets `words` to what runs a program there.
command_on() {
	local place=guest
	[[ $1 != verbena ]] || place=host
	words=("$rig" "$place" env ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0 "${@:2}")
	[[ $1 == kernel ]] || words+=("$build/bin/verbena" run "${verbena_options[@]}" --)
}

# Returns once the server listens.
server() {
	command_on "$server_side" LD_PRELOAD="$build/tools/libannounce-listen.so" ANNOUNCE_FD=2
	: >"$scratch/server.log"
	timeout -k 2 "$TIME_LIMIT" "${words[@]}" "$@" </dev/null >>"$scratch/server.log" 2>&1 &
	server_pid=$!
	until grep -q 'listening$' "$scratch/server.log"; do
		kill -0 "$server_pid" 2>/dev/null || fail "the server ended before it listened: $*"
		sleep 0.05
	done
}

client() {
	command_on "$client_side"
	run_client "${words[@]}" "$@" </dev/null
}

# perftest PROGRAM [FLAG]...: runs both halves.
perftest() {
	server "$@" -F -p $((++port))
	client "$@" -F -p "$port" "$(server_address 4)"
	wait_for_server
}
