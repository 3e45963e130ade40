# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # the variables are rig.sh's
# The roce device against Linux rxe. On both, GID 1 is the IPv4 address.

verbena_options=(--device roce:br0)

# impaired COMMAND...: from now on, the guest's netem mangles RoCE packets in both directions.
impaired() {
	if [[ ! ${is_impaired-} ]]; then
		# shellcheck disable=SC2016 # for the guest's shell
		"$rig" guest sh -ec '
			ip link add ifb0 type ifb
			ip link set ifb0 up
			tc qdisc add dev eth0 ingress
			tc filter add dev eth0 ingress u32 match u8 0 0 action mirred egress redirect dev ifb0
			for link in eth0 ifb0; do
				tc qdisc add dev $link root handle 1: prio priomap 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0
				tc qdisc add dev $link parent 1:3 netem limit 10000 \
					loss 5% duplicate 5% delay 200us reorder 95%
				tc filter add dev $link parent 1: protocol ip u32 \
					match ip protocol 17 0xff match ip dport 4791 0xffff flowid 1:3
			done'
	fi
	is_impaired=yes
	"$@"
}

# pingpong SERVICE BYTES [FLAG]...
pingpong() {
	local command=("ibv_$1_pingpong" -p $((++port)) -g 1 -s "$2" -n 50 --chk "${@:3}")
	server "${command[@]}"
	client "${command[@]}" "$(server_address 4)"
	wait_for_server
	expect client '^50 iters in'
	expect server '^50 iters in'
	! grep -q 'invalid data' "$scratch"/*.log || fail "the data is wrong"
}

datagrams() {
	server udaddy -b "$(server_address 4)"
	client udaddy -s "$(server_address 4)"
	wait_for_server
	expect client '^return status 0'
	expect server '^return status 0'
}

for side in kernel verbena; do
	roles $side
	check $side-serves.rping ping_pong
	check $side-serves.rping-ipv6 ping_pong 6
	check $side-serves.udaddy datagrams
	check $side-serves.ibv_rc_pingpong pingpong rc 10001
	check $side-serves.ibv_uc_pingpong pingpong uc 10001
	check $side-serves.ibv_ud_pingpong pingpong ud 1001
	check $side-serves.ibv_srq_pingpong pingpong srq 10001 -q 4
	for verb in send write read atomic; do
		check $side-serves.ib_${verb}_lat transfer ib_${verb}_lat -x 1 -n 50
		check $side-serves.ib_${verb}_bw transfer ib_${verb}_bw -x 1 -n 50
	done
	check $side-serves.ib_atomic_bw-swap transfer ib_atomic_bw -x 1 -n 50 -A CMP_AND_SWAP
	check $side-serves.ib_read_bw-4m transfer ib_read_bw -R -n 5 -s 4194304
done

for side in kernel verbena; do
	roles $side
	check $side-serves.lossy.rping impaired ping_pong
	check $side-serves.lossy.ibv_rc_pingpong impaired pingpong rc 10001
	for verb in send write read atomic; do
		check $side-serves.lossy.ib_${verb}_bw impaired transfer ib_${verb}_bw -x 1 -n 20
	done
done
