# shellcheck shell=bash
# For scripts that run in a network namespace of their own, and need a second one.

# shellcheck source=tools/common.sh
source "${BASH_SOURCE%/*}/common.sh"

# configure_link INTERFACE NUMBER [COMMAND]...
configure_link() {
	"${@:3}" ip -batch - <<-END
		link set lo up
		address add 192.0.2.$2/24 dev $1
		address add 2001:db8::$2/64 dev $1 nodad
		link set $1 up
	END
}

# Joins `near`, at 192.0.2.1 and 2001:db8::1, to `far`, at .2 and ::2, by a veth pair. Sets `there`
# to the words that run a command in far's namespace, which lasts until this script ends.
join_second_network() {
	coproc unshare --net sh -c 'echo && exec cat'
	read -r <&"${COPROC[0]}"
	there=(nsenter --net --target "$COPROC_PID")
	ip link add near type veth peer name far netns "$COPROC_PID"
	configure_link near 1
	configure_link far 2 "${there[@]}"
}
