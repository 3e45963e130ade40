/*
 * A death moves a socket, and for a moment its packets go astray. An ack that is lost so is never
 * repeated if its sender ends too. So each process also writes what it has taken into memory that
 * its peers on this host keep.
 */
#include <errno.h>
#include <stdatomic.h>

#include "drivers/udp/udp.h"
#include "os/fd.h"
#include "os/local_socket.h"
#include "os/segment.h"

/* For each queue pair: its peer's number above the PSN, or zero. */
typedef _Atomic uint64_t receipt_t;
#define TABLE_SIZE (IBTA_QPS * sizeof(receipt_t))
/* A dead peer's table stays for at least this long, for our queue pairs to look in. */
#define SWEEP_GAP (2 * VB_SECOND)

static struct {
	int fd;
	receipt_t *own;
	const receipt_t *of[IBTA_LAST_BLOCK + 1];
	bool orphaned[IBTA_LAST_BLOCK + 1]; /* as of the last sweep */
	struct vb_timer sweep;
} receipts;

int udp_receipts_open(void)
{
	receipts.fd = vb_segment_create("verbena-receipts", TABLE_SIZE);
	if (receipts.fd < 0)
		return receipts.fd;
	receipts.own = vb_segment_map(receipts.fd, TABLE_SIZE, true);
	if (!receipts.own)
		udp_receipts_close();
	return receipts.own ? 0 : -ENOMEM;
}

int udp_receipts_send(int socket)
{
	return vb_local_send(socket, &udp_self.block, sizeof(udp_self.block), &receipts.fd, 1);
}

void udp_receipts_adopt(uint32_t block, int fd)
{
	vb_segment_unmap(receipts.of[block], TABLE_SIZE);
	receipts.of[block] = vb_segment_map(fd, TABLE_SIZE, false);
	receipts.orphaned[block] = false;
}

static void sweep(struct vb_timer *timer)
{
	for (uint32_t block = 1; block <= IBTA_LAST_BLOCK; block++) {
		if (receipts.orphaned[block]) {
			vb_segment_unmap(receipts.of[block], TABLE_SIZE);
			receipts.of[block] = NULL;
		}
		receipts.orphaned[block] = receipts.of[block] && !udp_block_is_taken(block);
		if (receipts.orphaned[block])
			vb_timer_start(timer, SWEEP_GAP, sweep);
	}
}

void udp_receipts_review(void)
{
	if (!vb_timer_running(&receipts.sweep))
		vb_timer_start(&receipts.sweep, SWEEP_GAP, sweep);
}

void udp_write_receipt(uint32_t qpn, uint32_t peer_qpn, uint32_t psn)
{
	/* Release, so that a peer that sees it finds the message in place. */
	atomic_store_explicit(&receipts.own[qpn % IBTA_QPS], (uint64_t)peer_qpn << 32 | psn,
			      memory_order_release);
}

bool udp_read_receipt(const union ibv_gid *host, uint32_t peer_qpn, uint32_t qpn, uint32_t *psn)
{
	uint32_t block = peer_qpn >> IBTA_INDEX_BITS;

	if (block > IBTA_LAST_BLOCK || !receipts.of[block] || !ibta_gid_is_ours(host))
		return false;
	/* Acquire, to pair with the store above. */
	uint64_t receipt = atomic_load_explicit(&receipts.of[block][peer_qpn % IBTA_QPS],
						memory_order_acquire);

	*psn = (uint32_t)receipt;
	return receipt >> 32 == qpn;
}

void udp_receipts_close(void)
{
	vb_timer_stop(&receipts.sweep);
	for (uint32_t block = 1; block <= IBTA_LAST_BLOCK; block++)
		vb_segment_unmap(receipts.of[block], TABLE_SIZE);
	vb_fd_close(receipts.fd);
	vb_segment_unmap(receipts.own, TABLE_SIZE);
	udp_receipts_forget();
}

void udp_receipts_forget(void)
{
	receipts = (typeof(receipts)){ 0 };
}
