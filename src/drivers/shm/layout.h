/* What processes on a fabric share. A peer can change any of it at any time: copy, then check. */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/uio.h>

#include "util/compiler.h"

#define SHM_SLOTS 1024U
#define SHM_DATA_SIZE (1U << 20)
#define SHM_INLINE_SIZE 24U

/* A QP number is its process's node number, then its index there. */
#define SHM_INDEX_BITS 14
#define SHM_QPS (1U << SHM_INDEX_BITS)
#define SHM_LAST_NODE 1022U
#define SHM_MULTICAST_LIDS 0x4000U

enum shm_kind {
	/* Requests. These have the values of ibv_wr_opcode. */
	SHM_WRITE,
	SHM_WRITE_WITH_IMM,
	SHM_SEND,
	SHM_SEND_WITH_IMM,
	SHM_READ,
	SHM_COMPARE_SWAP,
	SHM_FETCH_ADD,
	SHM_SEND_WITH_INV = 9,
	SHM_FLUSH = 14,
	SHM_ATOMIC_WRITE,

	SHM_SYNC =
		32, /* opens a run of requests; after a refusal, all are dropped until the next */
	SHM_DATAGRAM,
	SHM_MULTICAST, /* a datagram whose bytes start with the group's GID */
	SHM_REPLY,     /* data for a Read or an atomic */
	SHM_ABORT,     /* the replies that are owed will not come */
	SHM_GRANT,     /* leave to write into a region directly */
	SHM_CM,
	SHM_SELECT, /* a request: those after it are for the XRC SRQ that `key` names */
	SHM_TARGET, /* `key` is shm_news about the XRC target `to_qpn` */
};

enum shm_flags {
	SHM_STREAMING = 1 << 0, /* more is likely to follow at once */
	SHM_WANTS_GRANT = 1 << 1,
	SHM_SOLICITED = 1 << 2,
	SHM_HAS_IMMEDIATE = 1 << 3, /* for a datagram, as is the next */
	SHM_HAS_GRH = 1 << 4,
	SHM_UNRELIABLE = 1 << 5,
	SHM_LINGERS = 1 << 6, /* its sender waits in the library for a write in answer */
};

struct shm_sync {
	uint16_t from_lid, to_lid;
	uint8_t mtu;
	uint8_t xrc;	 /* `key` names the first SRQ */
	uint8_t resumes; /* earlier requests may have gone to other processes, so any PSN will do */
};

enum shm_news {
	SHM_TARGET_STATE,
	SHM_TARGET_GONE,
	/* To the target's home: */
	SHM_TARGET_ASK,
	SHM_TARGET_HOLD,   /* the program has a handle */
	SHM_TARGET_FOLLOW, /* it has none */
};

struct shm_target_state {
	uint64_t file_system, file; /* of its domain */
	uint16_t lid;
	uint8_t state, fault;
	struct ibv_qp_attr attr;
};

struct shm_grant {
	uint64_t length;
	uint64_t memory;
	uint32_t epoch;
};

/* One cache line, so that a small message costs one transfer between cores. */
struct shm_frame {
	uint16_t stamp; /* the frame's position plus one, written last */
	uint8_t kind;
	uint8_t flags;
	uint32_t receipt; /* for the opposite ring, which saves a look at that ring's own */
	uint32_t to_qpn, from_qpn;
	uint32_t length; /* of the whole message */
	uint32_t offset; /* of this frame's bytes in it; a datagram's flow label and class */
	uint32_t key;	 /* rkey, Q_Key, or the fault behind an abort */
	union {
		uint32_t immediate; /* or the key to invalidate */
		uint32_t psn; /* of a sync, and of the request that a reply or an abort is for */
	};
	union {
		uint64_t address;
		struct {
			uint16_t from_lid, to_lid;
			uint8_t from_gid, to_gid, sl, hop_limit;
		} route;
	};
	union {
		char bytes[SHM_INLINE_SIZE]; /* the message, if it fits */
		struct {
			uint32_t at, size; /* in the ring's data */
		} chunk;
		struct {
			uint64_t compare_add, swap;
		} atomic;
		struct {
			uint32_t length;
			uint8_t placement, level;
		} flush;
		struct shm_sync sync;
		struct shm_grant grant;
	};
};

_Static_assert(sizeof(struct shm_frame) == VB_CACHE_LINE, "a frame is one cache line");

/* Why a frame was refused. Zero accepts it. */
enum shm_refusal {
	SHM_ACCEPTED,
	SHM_NOT_READY, /* RNR; the detail is the timer's code */
	SHM_FAULT,     /* the detail is a vb_fault */
	SHM_BUSY,      /* replies are still owed, and this request must not overtake them */
	/* A card would stay silent about the rest, so the requester waits as if it had. */
	SHM_NO_SUCH_QP,
	SHM_WRONG_STATE, /* the detail is the state */
	SHM_WRONG_PEER,
	SHM_WRONG_LID,
	SHM_WRONG_PSN,
	SHM_OUT_OF_SYNC,
	SHM_CUT_OFF,
	SHM_ASKING, /* the XRC target's home has been asked about it */
	SHM_REFUSALS,
};

struct shm_verdict {
	uint8_t refusal, detail;
};

/*
 * A receipt counts the frames consumed and, above that, the frames refused. While the second
 * count stands still, consumed means done, so there are no acknowledgement frames.
 */
#define SHM_CONSUMED_BITS 21
#define SHM_CONSUMED_MASK ((1U << SHM_CONSUMED_BITS) - 1)

/* Frames from one process to another, for all the queue pairs between them. */
struct shm_ring {
	/* Written by the consumer. */
	VB_APART _Atomic uint32_t receipt;
	VB_APART _Atomic uint32_t grant_epoch;
	VB_APART struct shm_verdict verdicts[SHM_SLOTS]; /* the producer clears them */

	/* The producer's direct write; see direct.c. */
	VB_APART _Atomic uint32_t direct_steps; /* odd during the call */
	_Atomic int direct_thread;
	volatile struct iovec direct_target[2];

	VB_APART struct shm_frame frames[SHM_SLOTS];
	_Alignas(4096) char data[SHM_DATA_SIZE];
};

/* What a process tells all its peers about itself. */
struct shm_status {
	/* A vb_attention, under a count of changes so that a peer rings once for each. */
	VB_APART _Atomic uint32_t attention;
	VB_APART atomic_bool awaiting;
	VB_APART _Atomic int core; /* where it last waited, rang or lingered */
	VB_APART _Atomic uint16_t groups[SHM_MULTICAST_LIDS]; /* that it has joined, by LID */
};

#define SHM_ATTENTION_MASK 3U

/* The first message on a socket, with the sender's ring, status and bell. */
struct shm_hello {
	char build[64];
	uint32_t node;
	int32_t pid;
	uint64_t pid_namespace; /* zero if the sender neither makes nor takes direct writes */
	uint64_t landmark;
};
