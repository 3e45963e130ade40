/*
 * mangle-roce PERCENT COMMAND...: runs a command while that share of its RoCE packets over IPv4 is
 * lost, as many are repeated, and as many come late. UC and UD packets are spared, apart from the
 * connection manager's. It reroutes the network namespace, so run it under tools/isolate.
 *
 * It stands in for netem, which not every kernel has.
 */
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define DESTINATION_AT 16
#define FIRST_MULTICAST 224
#define BTH_AT 28
#define FIRST_UNRELIABLE_OPCODE 0x20
#define MOST_OVERTAKING 3
#define LONGEST_DELAY_NS 200000
#define SKIPPED 77

static const char detour[] =
	"set -e\n"
	"ip link set mangle mtu 9000 txqueuelen 30000 up\n"
	"for setting in accept_local=1 route_localnet=1 rp_filter=0; do\n"
	"	echo ${setting#*=} | tee /proc/sys/net/ipv4/conf/*/${setting%=*} >/dev/null\n"
	"done\n"
	"ip address add 198.51.100.1/24 dev mangle\n"
	"ip route add default dev mangle table 7\n"
	"ip rule add priority 1 iif lo ipproto udp dport 4791 lookup 7\n"
	"ip rule add priority 2 lookup local\n"
	"ip rule delete priority 0\n";

struct packet {
	ssize_t size;
	unsigned char bytes[9000];
};

static int tun;
static long percent;
static struct packet late;
static long overtaking;

static void deliver(const struct packet *packet)
{
	if (packet->size && write(tun, packet->bytes, (size_t)packet->size) < 0)
		err(1, "write");
}

static void deliver_late(void)
{
	deliver(&late);
	late.size = 0;
}

static bool is_spared(const struct packet *packet)
{
	const unsigned char *bth = packet->bytes + BTH_AT;

	return packet->size < BTH_AT + 8 ||
	       (bth[0] >= FIRST_UNRELIABLE_OPCODE && (bth[5] || bth[6] || bth[7] != 1));
}

static void relay(const struct packet *packet)
{
	long fate = is_spared(packet) ? 100 : lrand48() % 100;

	/* The kernel has given this host its own copy of a multicast packet. */
	if (fate < percent || packet->bytes[DESTINATION_AT] >= FIRST_MULTICAST)
		return;
	if (fate < 2 * percent) {
		deliver_late();
		late = *packet;
		overtaking = 1 + lrand48() % MOST_OVERTAKING;
		return;
	}
	deliver(packet);
	if (fate < 3 * percent)
		deliver(packet);
	if (--overtaking == 0)
		deliver_late();
}

static void relay_until(int ended)
{
	struct pollfd waits[] = { { tun, POLLIN, 0 }, { ended, POLLIN, 0 } };
	const struct timespec delay = { 0, LONGEST_DELAY_NS };
	static struct packet packet;

	while (!waits[1].revents) {
		if (!ppoll(waits, 2, late.size ? &delay : NULL, NULL))
			deliver_late();
		while ((packet.size = read(tun, packet.bytes, sizeof(packet.bytes))) > 0)
			relay(&packet);
	}
}

static void run_detour(void)
{
	int status;

	if (!fork()) {
		execlp("sh", "sh", "-c", detour, NULL);
		err(1, "sh");
	}
	if (wait(&status) < 0 || status)
		errx(1, "cannot reroute the namespace");
}

int main(int argc, char **argv)
{
	struct ifreq request = { .ifr_name = "mangle", .ifr_flags = IFF_TUN | IFF_NO_PI };
	int status;

	if (argc < 3)
		errx(2, "usage: mangle-roce PERCENT COMMAND...");
	if (!getenv("ISOLATED"))
		errx(2, "run it under tools/isolate");
	percent = strtol(argv[1], NULL, 10);
	tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	if (tun < 0 || ioctl(tun, TUNSETIFF, &request))
		err(SKIPPED, "/dev/net/tun");
	run_detour();
	setenv("MANGLED", argv[1], 1);

	pid_t command = fork();

	if (!command) {
		execvp(argv[2], argv + 2);
		err(127, "%s", argv[2]);
	}
	int ended = (int)syscall(SYS_pidfd_open, command, 0);

	if (ended < 0)
		err(1, "pidfd_open");
	relay_until(ended);
	waitpid(command, &status, 0);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
