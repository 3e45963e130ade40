/*
 * The UDP link. One user's processes share port 4791 of an address as a group of sockets, and a
 * filter program steers each packet to the socket of the process that it is for.
 *
 * What the program is made from, each process publishes as the names of local sockets. Those need
 * no file, can be read while their owner is stopped, and vanish when it dies.
 */
#pragma once

#include "drivers/ibta/gids.h"
#include "drivers/ibta/ports.h"
#include "os/udp.h"
#include "wire/ib.h"

#define UDP_SCOPE "/udp"
#define UDP_NO_INDEX UINT32_MAX
#define UDP_NO_BLOCK 0
#define UDP_LARGEST_PACKET (4096 + VB_IB_OVERHEAD)

/* Who is in an address's group, and who listens there. */
struct udp_roster {
	uint32_t index_of[IBTA_LAST_BLOCK + 1]; /* each block's socket, or UDP_NO_INDEX */
	uint32_t members;
	uint32_t service_count;
	struct udp_service {
		uint32_t id; /* the port space and the port */
		uint32_t block;
	} * services;
};

#define UDP_SHOWN_SENDERS 64

struct udp_sender {
	union ibv_gid address;
	uint64_t port;
};

struct udp_channel {
	struct vb_list entry;
	union ibv_gid local;
	unsigned int interface;
	int receiver, sender;
	uint16_t source_port;
	bool multicast;		   /* it only receives, and is in no group of sockets */
	struct vb_udp_marks marks; /* the sender's */
	bool sends_singly;	   /* the interface cannot take runs */
	struct vb_icrc_memo memo;

	uint32_t index; /* of `receiver` in its group, as published under `name` */
	int name;
	uint32_t probe_round, probe_hit;
	uint16_t probe_port;
	bool doubts_index;
	bool patrolled; /* a death could move it unnoticed */
	struct udp_roster roster;
	struct udp_strays {
		struct vb_list list;
		unsigned int count;
		struct vb_timer timer;
		uint64_t sorted_at;
	} strays;
	uint8_t arrivals[VB_UDP_LARGEST];

	bool announced; /* this and the next are for a capture */
	struct udp_sender shown_senders[UDP_SHOWN_SENDERS];
};

/* This process. */
extern struct udp_member {
	uint32_t block;
	struct vb_list channels;
} udp_self;

extern const struct ibta_driver vb_udp_driver;

/* names.c */
VB_PRINTF(2) struct ibta_name udp_name(const struct udp_channel *channel, const char *format, ...);
/* These two return a socket that holds the name. */
int udp_publish_index(const struct udp_channel *channel, uint32_t index);
int udp_publish_service(const struct udp_channel *channel, uint32_t service);
/* Whether that block has a socket at the address. It reads all the names. */
bool udp_is_member(const union ibv_gid *host, uint32_t block);
/* Reads the channel's roster afresh, and returns 1 if it has changed. On failure the old stays. */
int udp_roster_read(struct udp_channel *channel);

/* steering.c */
int udp_steer(const struct udp_channel *channel);
/* The block that a packet is for, by the same rules; UDP_NO_BLOCK if it does not say. */
uint32_t udp_addressee(const struct udp_roster *roster, const struct vb_frame *frame);
/* Whether it is a REJ from a peer that gave up before it learnt our id. */
bool udp_is_withdrawal(const struct vb_frame *frame);

/* channel.c */
/* A link-local address is taken to be on the interface with this index. */
union vb_address udp_socket_address(const union ibv_gid *gid, uint16_t port,
				    unsigned int interface);
int udp_channel_open(const struct vb_link_end *end, void **opened, char why[VB_LINK_WHY]);
void udp_channel_close(void *state);
void udp_send(void *state, uint32_t station, const struct vb_route *route,
	      const struct vb_frame *frames, size_t count);
/* Sends from a new source port, which it returns. */
int udp_send_afresh(struct udp_channel *channel, const struct vb_route *route,
		    const struct vb_frame *frame);
int udp_receive(void *state, struct vb_route *route, struct vb_frame frames[IBTA_BATCH_PACKETS]);
void udp_expect_datagrams(void *state);
int udp_measure(void *state, const union ibv_gid *remote, struct vb_reach *reach);

/* group.c */
enum udp_news {
	UDP_PACKETS_STRAYED,
	UDP_MEMBERS_CHANGED,
	UDP_WARNED, /* by another process, that our index may be wrong */
};

int udp_group_enter(struct udp_channel *channel);
/* Brings the roster and the filter up to date. */
int udp_group_refresh(struct udp_channel *channel);
/* Something has changed, so this process's sockets may have moved. */
void udp_groups_review(enum udp_news news);
void udp_probe_arrives(struct udp_channel *channel, const struct vb_route *route,
		       const struct vb_frame *frame);
void udp_groups_stop(void);
void udp_groups_forget(void);

/* strays.c */
/* Keeps a packet that is not plainly ours, until its owner is known. */
void udp_stray_keep(struct udp_channel *channel, const struct vb_route *route,
		    const struct vb_frame *frame);
void udp_strays_finish(struct udp_channel *channel);

/* receipts.c */
int udp_receipts_open(void);
/* Sends our block, with the descriptor that the other end adopts. */
int udp_receipts_send(int socket);
void udp_receipts_adopt(uint32_t block, int fd);
void udp_write_receipt(uint32_t qpn, uint32_t peer_qpn, uint32_t psn);
bool udp_read_receipt(const union ibv_gid *host, uint32_t peer_qpn, uint32_t qpn, uint32_t *psn);
/* A peer may have died, whose table can go in a while. */
void udp_receipts_review(void);
void udp_receipts_close(void);
void udp_receipts_forget(void);

/* ties.c */
int udp_join(char why[VB_LINK_WHY]);
void udp_leave(void);
void udp_forget(void);
bool udp_block_is_taken(uint32_t block);
/* Watches for that block's death, which may move other sockets. */
void udp_tie(uint32_t block);
void udp_watch(const union ibv_gid *host, uint32_t block);
/* Hands over a packet that was steered wrongly; with none, only the news that some might be. */
void udp_forward(uint32_t block, const struct vb_route *route, const struct vb_frame *frame);

/* By which this host's processes find each other's sockets. It is no program's traffic. */
static inline bool udp_is_probe(const struct vb_frame *frame)
{
	return vb_get_be24(frame->bytes + VB_BTH_QPN_AT) % IBTA_QPS == 0;
}

/* tap.c */
VB_COLD void udp_tap_sending(struct udp_channel *channel, const struct vb_route *route,
			     const struct vb_frame *frames, size_t count);
VB_COLD void udp_tap_received(struct udp_channel *channel, const struct vb_route *route,
			      const struct vb_frame *frame, uint16_t likely_id);
