#include "harness.h"

#define IBTA                                                                                       \
	(IB_CM | MANUAL_CONNECT | IMMEDIATES | ATOMICS | RNR_RETRY | ACKS | UNRELIABLE |           \
	 MULTICAST | PLACEMENT | XRC | REMOTE_INVALIDATION)

static const struct profile profiles[] = {
	{
		/* ib */
		.transport = IBV_TRANSPORT_IB,
		.link_layer = IBV_LINK_LAYER_INFINIBAND,
		.features = IBTA | LIDS | WAITS_FOR_STOPPED | XRC_ACROSS_PROCESSES,
		.max_inline = 1024,
	},
	{
		/* roce */
		.transport = IBV_TRANSPORT_IB,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
		.features = IBTA,
		.max_inline = 1024,
		.gid_index = 1,
	},
	{
		/* iwarp */
		.transport = IBV_TRANSPORT_IWARP,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
		.features = ATOMICS | WAITS_FOR_STOPPED | REMOTE_INVALIDATION | STREAMS,
		.max_inline = 1024,
	},
};

struct profile profile;

void profile_load(struct ibv_context *context)
{
	struct ibv_port_attr port;

	assert_ok(ibv_query_port(context, PORT, &port));
	for (size_t i = 0; i < COUNT(profiles); i++)
		if (profiles[i].transport == context->device->transport_type &&
		    profiles[i].link_layer == port.link_layer)
			profile = profiles[i];
	assert_int_not_equal(profile.features, 0);

	const char *seed = getenv("VERBENA_CHAOS");

	if (!seed || !*seed)
		profile.features |= PROMPT_ERRORS;
	if (has(PROMPT_ERRORS) || profile.transport != IBV_TRANSPORT_IWARP)
		profile.features |= MARKERS_FLUSH;

	if (!getenv("MANGLED"))
		profile.features |= LOSSLESS;

	/* Keeps the harness's rdma_cm path tested on a device that does not need it. */
	if (getenv("CONFORMANCE_USE_CM"))
		profile.features &= ~(MANUAL_CONNECT | UNRELIABLE);
}
