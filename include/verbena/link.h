/*
 * Link drivers: verbs over anything that moves packets.
 *
 * A driver is a shared object that defines `verbena_link`, and links against nothing of Verbena's.
 * `verbena run --device link:PATH` loads it. It may lose, repeat, reorder or damage frames.
 *
 *  - Calls never overlap, but come from any thread. They must not call the verbs, and only `open`
 *    and `close` may wait: the whole stack stands still meanwhile.
 *  - Each process is a station, with a number that no other on its host and fabric has.
 *  - A frame must reach the station that it is sent to, even if that is the sender. It may reach
 *    any others too, so the simplest driver gives every frame to everyone.
 *  - Calls that fail return a negative errno.
 *
 * See docs/link.md. Build with `cc -shared -fPIC $(pkg-config --cflags verbena)`.
 */
#ifndef VERBENA_LINK_H
#define VERBENA_LINK_H

#include <infiniband/verbs.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VB_LINK_BATCH 64	   /* frames in one call */
#define VB_LINK_WHY 200		   /* bytes in a reason */
#define VB_LINK_EVERYONE 0	   /* stations are 1 and up */
#define VB_LINK_DEFAULT_FRAME 1064 /* bytes, for an MTU of 1024 */
#define VB_LINK_LARGEST_FRAME 4136 /* for an MTU of 4096 */

/* Who opens the link. It may gain fields at its end, and lasts only for the call. */
struct vb_link_end {
	const struct ibv_device *device;
	union ibv_gid address;
	uint32_t station;
	const char *fabric; /* from --fabric: a name, or a folder's absolute path */
};

/*
 * What goes with a frame, and must arrive with it. IPv4 addresses are mapped, and numbers are in
 * host order. It has no padding, and will not change.
 */
struct vb_route {
	union ibv_gid source, destination;
	uint32_t flow_label;
	uint8_t traffic_class, hop_limit;
	uint16_t source_port;
};

/* One InfiniBand packet, from its base transport header to its invariant CRC. */
struct vb_frame {
	uint8_t *bytes;
	uint32_t size;
};

struct vb_reach {
	uint32_t largest_frame;
	/* How much may be on its way to one station. A frame counts as 1024 + twice its payload. */
	uint32_t window;
};

/*
 * The table grows only at its end, and what is missing or zero has a default. So a driver keeps
 * working on newer stacks, and works on older ones unless it sets something that they lack.
 */
struct vb_link {
	size_t size; /* sizeof(struct vb_link) */

	/*
	 * Returns a descriptor that polls as readable while frames wait, and that `close` closes.
	 * `*link` is passed to the other calls. On failure, it may write the reason into `why`.
	 */
	int (*open)(const struct vb_link_end *end, void **link, char why[VB_LINK_WHY]);
	void (*close)(void *link);
	/* The frames lie end to end, and last only for the call. What finds no room is dropped. */
	void (*send)(void *link, uint32_t station, const struct vb_route *route,
		     const struct vb_frame *frames, size_t count);
	/*
	 * Returns how many frames it gives, or -EAGAIN if none waits. They share the route, and
	 * their bytes, which are the driver's, must last until its next `receive` or `close`.
	 */
	int (*receive)(void *link, struct vb_route *route, struct vb_frame frames[VB_LINK_BATCH]);

	/* The rest is optional. */

	/* Sets the port's MTU. The default is VB_LINK_DEFAULT_FRAME. */
	size_t largest_frame;
	/* May correct the defaults in `reach` for one destination, or say that there is no way. */
	int (*measure)(void *link, const union ibv_gid *remote, struct vb_reach *reach);
	/*
	 * In a forked child, in place of `close`: lets go of what it shares with the parent,
	 * without disturbing it. The descriptor from `open` is closed already.
	 */
	void (*forget)(void);
};

extern __attribute__((visibility("default"))) const struct vb_link verbena_link;

#ifdef __cplusplus
}
#endif

#endif
