# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # the variables are rig.sh's
# The iwarp device against Linux siw.

# tune_siw CRC_REQUIRED PEER_TO_PEER MPA_VERSION
tune_siw() {
	[[ ${siw_tuning-} != "$*" ]] || return 0
	"$rig" guest sh -c "cd /sys/module/siw/parameters &&
		echo $1 >mpa_crc_required && echo $2 >peer_to_peer && echo $3 >mpa_version"
	siw_tuning=$*
}

# agreeing CRC MODE COMMAND...: the client alone asks for both, and Verbena says what was agreed.
agreeing() {
	local crc=$1 mode=$2 log=client
	verbena_options=(--device iwarp --debug)
	if [[ $server_side == verbena ]]; then
		log=server
		verbena_options+=(--mpa no-crc)
		tune_siw "$([[ $crc == crc ]] && echo 1 || echo 0)" \
			"$([[ $mode == p2p ]] && echo 1 || echo 0)" \
			"$([[ $mode == revision-1 ]] && echo 1 || echo 2)"
	else
		[[ $crc == crc ]] || verbena_options+=(--mpa no-crc)
		[[ $mode == p2p ]] || verbena_options+=(--mpa no-p2p)
		tune_siw 0 0 2
	fi
	"${@:3}"
	[[ $mode != revision-1 ]] || mode=no-p2p
	expect "$log" "is connected to .*: $crc, $mode,"
}

# With nothing set on either side, Verbena asks for a CRC in either role.
by_default() {
	verbena_options=(--device iwarp --debug)
	tune_siw 0 0 2
	"$@"
	expect "$([[ $server_side == verbena ]] && echo server || echo client)" ': crc, '
}

# The server sends first. siw overlooks the first message of some connections, until another comes.
many_connections() {
	local options=(-p $((++port)) -c 20 -C 2)
	server ucmatose -b "$(server_address 4)" "${options[@]}"
	client ucmatose -s "$(server_address 4)" "${options[@]}"
	wait_for_server
	expect client '^return status 0'
	expect server '^return status 0'
}

for side in kernel verbena; do
	roles $side
	check $side-serves.default.rping by_default ping_pong
	check $side-serves.default.rping-ipv6 by_default ping_pong 6
	check $side-serves.crc.p2p.ucmatose agreeing crc p2p many_connections
	for verb in send write read; do
		check $side-serves.default.ib_${verb}_lat by_default transfer ib_${verb}_lat -R -n 50
	done
	for crc in crc no-crc; do
		for mode in p2p no-p2p; do
			check $side-serves.$crc.$mode.rping agreeing $crc $mode ping_pong
			for verb in send write read; do
				check $side-serves.$crc.$mode.ib_${verb}_bw \
					agreeing $crc $mode transfer ib_${verb}_bw -R -n 50
			done
		done
	done
done
check verbena-serves.crc.revision-1.rping agreeing crc revision-1 ping_pong

# siw's client, as Linux builds it, waits for a server that RFC 5044 forbids to send first.
server_first() {
	"$@"
	expect server 'the server sends first'
}

check verbena-serves.first.ucmatose server_first by_default many_connections
check verbena-serves.first.ib_write_lat server_first by_default transfer ib_write_lat -R -n 50
