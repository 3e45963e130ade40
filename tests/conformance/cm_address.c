/* rdma_cm: addresses, ports and options. */
#include <netdb.h>

#include "harness/cm.h"

/* Reserved for documentation, so that no host has it. Nothing is ever sent there. */
#define NOT_OURS "192.0.2.1"

static const struct way {
	const char *name, *listen_at, *call;
	bool arrives;
} ways[] = {
	{ "IPv4", "127.0.0.1", "127.0.0.1", true },
	{ "IPv6", "::1", "::1", true },
	{ "the IPv4 wildcard", "0.0.0.0", "127.0.0.1", true },
	{ "the IPv6 wildcard", "::", "::1", true },
	{ "IPv4 to the IPv6 wildcard", "::", "127.0.0.1", true },
	{ "to the wildcard itself", "0.0.0.0", "0.0.0.0", true },
	{ "IPv6 to the IPv4 wildcard", "0.0.0.0", "::1", false },
	{ "another address", "127.0.0.2", "127.0.0.1", false },
};

static void require_ipv6_if(const char *host)
{
	union address address = address_of("::1", 0);
	int probe = socket(AF_INET6, SOCK_DGRAM, 0);
	bool usable = !bind(probe, &address.any, sizeof(address));

	close(probe);
	if (strchr(host, ':') && !usable)
		skip();
}

static void serve_once(struct peer *parent, const void *arg)
{
	const struct way *way = arg;
	struct rdma_cm_id *listener = listen_at(RDMA_PS_TCP, way->listen_at, 0);
	in_port_t port = rdma_get_src_port(listener);

	tell(parent, &port, sizeof(port));
	if (way->arrives)
		assert_ok(rdma_accept(with_qp(next_request(listener).event.id), USUAL));
	meet(parent);
}

static void a_request_finds_its_listener(void **state)
{
	const struct way *way = *state;
	in_port_t port;

	require_ipv6_if(way->listen_at);
	require_ipv6_if(way->call);

	struct peer *server = peer_fork(serve_once, way);

	hear(server, &port, sizeof(port));

	struct rdma_cm_id *id = call(way->call, port, USUAL);

	if (way->arrives)
		expect_cm(id, ESTABLISHED);
	else
		expect_no_listener(id);
	peer_finish(server);
}

static void both_ends_know_both_addresses(void **state)
{
	struct ids ids = ids_connected();

	assert_int_not_equal(rdma_get_src_port(ids.a), 0);
	assert_int_equal(rdma_get_dst_port(ids.a), rdma_get_src_port(ids.listener));
	assert_memory_equal(rdma_get_local_addr(ids.a), rdma_get_peer_addr(ids.b), 8);
	assert_memory_equal(rdma_get_peer_addr(ids.a), rdma_get_local_addr(ids.b), 8);
	assert_int_equal(ids.b->port_num, PORT);
	if (!has(IB_CM))
		return;
	assert_int_equal(ids.a->route.num_paths, 1);
	assert_int_equal(ids.b->route.num_paths, 1);
	assert_memory_equal(&ids.a->route.path_rec->dgid, &ids.b->route.addr.addr.ibaddr.sgid, 16);
}

static void ids_share_the_listed_context_and_a_pd(void **state)
{
	struct ids ids = ids_connected();
	int count = 0;
	struct ibv_context **contexts = rdma_get_devices(&count);

	assert_true(count >= 1);
	assert_null(contexts[count]);
	assert_ptr_equal(ids.a->verbs, contexts[0]);
	assert_ptr_equal(ids.b->verbs, contexts[0]);
	assert_ptr_equal(ids.a->pd, ids.b->pd);
	assert_ptr_equal(ids.a->send_cq->cq_context, ids.a);
	rdma_free_devices(contexts);
}

static const struct clash {
	const char *name, *first, *second;
	bool ipv6_only;
	int error;
} clashes[] = {
	{ "one address", "127.0.0.1", "127.0.0.1", false, EADDRINUSE },
	{ "two addresses", "127.0.0.1", "127.0.0.2", false, 0 },
	{ "a wildcard, then an address", "0.0.0.0", "127.0.0.2", false, EADDRNOTAVAIL },
	{ "an address, then a wildcard", "127.0.0.2", "0.0.0.0", false, EADDRNOTAVAIL },
	{ "IPv4, then the IPv6 wildcard", "127.0.0.1", "::", false, EADDRNOTAVAIL },
	{ "the IPv6 wildcard, then IPv4", "::", "0.0.0.0", false, EADDRNOTAVAIL },
	{ "both wildcards with AFONLY", "0.0.0.0", "::", true, 0 },
};

static void set_flag(struct rdma_cm_id *id, int name, int value)
{
	assert_ok(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof(value)));
}

static void bind_second(const struct clash *clash, in_port_t port)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	set_flag(id, RDMA_OPTION_ID_AFONLY, clash->ipv6_only);

	int error = try_bind(id, clash->second, port) || rdma_listen(id, 1) ? errno : 0;

	/* TCP does not say what kind of address another process has. */
	if (has(IB_CM) || !clash->error || error != EADDRINUSE)
		assert_int_equal(error, clash->error);
	release_now(id);
}

static void bind_second_in_child(struct peer *parent, const void *clash)
{
	in_port_t port;

	hear(parent, &port, sizeof(port));
	bind_second(clash, port);
}

static void a_port_has_one_owner(void **state)
{
	const struct clash *clash = *state;

	require_ipv6_if(clash->first);
	require_ipv6_if(clash->second);

	struct peer *other = peer_fork(bind_second_in_child, clash);
	struct rdma_cm_id *first = listen_at(RDMA_PS_TCP, clash->first, 0);
	in_port_t port = rdma_get_src_port(first);

	bind_second(clash, port);
	tell(other, &port, sizeof(port));
	peer_join(other);
	release_now(first);
	listen_at(RDMA_PS_TCP, clash->second, port);
}

static void port_spaces_are_apart(void **state)
{
	require(IB_CM);

	in_port_t port = rdma_get_src_port(listen_at(RDMA_PS_UDP, NULL, 0));

	expect_no_listener(call(NULL, port, USUAL));
	listen_at(RDMA_PS_TCP, NULL, port);
}

static void reuseaddr_shares_a_port_but_not_with_a_listener(void **state)
{
	struct rdma_cm_id *first = new_id(RDMA_PS_TCP), *second = new_id(RDMA_PS_TCP);
	struct rdma_cm_id *scout = new_listener();
	in_port_t port = rdma_get_src_port(scout);

	release_now(scout);
	set_flag(first, RDMA_OPTION_ID_REUSEADDR, 1);
	set_flag(second, RDMA_OPTION_ID_REUSEADDR, 1);
	assert_ok(try_bind(first, NULL, port));
	assert_ok(try_bind(second, NULL, port));
	assert_fails_errno(try_bind(new_id(RDMA_PS_TCP), NULL, port), EADDRINUSE);
	assert_fails_errno(rdma_listen(first, 1), EADDRINUSE);
	release_now(second);
	assert_ok(rdma_listen(first, 1));
}

static void a_bound_id_calls_from_its_port(void **state)
{
	struct rdma_cm_id *listener = new_listener(), *id = new_id(RDMA_PS_TCP);

	assert_ok(try_bind(id, "0.0.0.0", 0));
	assert_null(id->verbs);

	in_port_t port = rdma_get_src_port(id);

	assert_ok(try_resolve(id, NULL, rdma_get_src_port(listener)));
	expect_cm(id, ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(id, DEADLINE_MS));
	expect_cm(id, ROUTE_RESOLVED);
	assert_ok(rdma_connect(with_qp(id), USUAL));
	assert_int_equal(rdma_get_dst_port(next_request(listener).event.id), port);
}

static void a_foreign_address_cannot_be_bound(void **state)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	assert_fails_errno(try_bind(id, NOT_OURS, 0), EADDRNOTAVAIL);
	assert_ok(try_bind(id, NULL, 0));
}

static void a_local_device_explains_a_foreign_address(void **state)
{
	require(LIDS);
	capture_messages();

	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	assert_ok(try_resolve(id, NOT_OURS, htons(1)));
	assert_true(expect_cm(id, ADDR_ERROR).event.status < 0);
	assert_int_equal(count_messages("--device"), 1);
	assert_ok(try_resolve(id, NULL, htons(1)));
	expect_cm(id, ADDR_RESOLVED);
}

static void calls_out_of_order_leave_the_id_usable(void **state)
{
	struct rdma_cm_id *listener = new_listener(), *id = new_id(RDMA_PS_TCP), *none;
	struct sockaddr unknown = { .sa_family = AF_UNIX };
	uint8_t byte = 1;

	assert_fails_errno(rdma_create_id(id->channel, &none, NULL, 77), EINVAL);
	assert_fails_errno(rdma_bind_addr(id, &unknown), EINVAL);
	assert_fails_errno(rdma_disconnect(id), EINVAL);
	assert_fails_errno(rdma_reject(id, NULL, 0), EINVAL);
	assert_fails_errno(rdma_set_option(id, RDMA_OPTION_ID, 99, &byte, 1), ENOSYS);
	assert_fails_errno(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &byte, 1),
			   EINVAL);
	assert_fails_errno(try_bind(listener, NULL, 0), EINVAL);
	assert_fails_errno(try_resolve(listener, NULL, htons(1)), EINVAL);

	assert_ok(try_resolve(id, NULL, rdma_get_src_port(listener)));
	expect_cm(id, ADDR_RESOLVED);
	assert_fails_errno(rdma_connect(id, USUAL), EINVAL);
	assert_fails_errno(rdma_listen(id, 1), EINVAL);
	assert_ok(rdma_resolve_route(id, DEADLINE_MS));
	expect_cm(id, ROUTE_RESOLVED);
	assert_fails_errno(rdma_connect(id, NULL), EINVAL);
	assert_fails_errno(rdma_connect(with_qp(id), PARAM(.initiator_depth = 200)), EINVAL);
	assert_ok(rdma_connect(id, USUAL));
	next_request(listener);
}

static void getaddrinfo_fills_in_one_side(void **state)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_NUMERICHOST, .ai_port_space = RDMA_PS_UDP };
	union address expected = address_of("127.0.0.1", htons(7471));
	struct rdma_addrinfo *info;

	assert_ok(rdma_getaddrinfo("127.0.0.1", "7471", &hints, &info));
	assert_int_equal(info->ai_qp_type, IBV_QPT_UD);
	assert_int_equal(info->ai_dst_len, sizeof(expected.v4));
	assert_memory_equal(info->ai_dst_addr, &expected, sizeof(expected.v4));
	assert_null(info->ai_src_addr);
	rdma_freeaddrinfo(info);
	assert_int_equal(rdma_getaddrinfo("no number", "7471", &hints, &info), EAI_NONAME);

	hints = (struct rdma_addrinfo){ .ai_flags = RAI_PASSIVE, .ai_family = AF_INET };
	expected = address_of("0.0.0.0", htons(7471));
	assert_ok(rdma_getaddrinfo(NULL, "7471", &hints, &info));
	assert_int_equal(info->ai_port_space, RDMA_PS_TCP);
	assert_memory_equal(info->ai_src_addr, &expected, sizeof(expected.v4));
	rdma_freeaddrinfo(info);
	assert_fails_errno(rdma_getaddrinfo(NULL, NULL, NULL, &info), EINVAL);
}

RUN_TESTS(TABLE(a_request_finds_its_listener, ways), TEST(both_ends_know_both_addresses),
	  TEST(ids_share_the_listed_context_and_a_pd), TABLE(a_port_has_one_owner, clashes),
	  TEST(port_spaces_are_apart), TEST(reuseaddr_shares_a_port_but_not_with_a_listener),
	  TEST(a_bound_id_calls_from_its_port), TEST(a_foreign_address_cannot_be_bound),
	  TEST(a_local_device_explains_a_foreign_address),
	  TEST(calls_out_of_order_leave_the_id_usable), TEST(getaddrinfo_fills_in_one_side))
