/* It fills a host's ports, so it needs a network namespace of its own. */
#include "mock.h"

#define FIRST_EPHEMERAL 32768
#define LAST_EPHEMERAL 60999
#define OTHER_PORT 20000

/* The end that closes first keeps its port in TIME_WAIT. */
static void connect_and_close(int listener, const union address *to, in_port_t port)
{
	union address from = address_of("127.0.0.1", htons(port));
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	assert_ok(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	assert_ok(bind(fd, &from.any, sizeof(from)));
	assert_ok(connect(fd, &to->any, sizeof(*to)));
	assert_ok(close(fd));
	assert_ok(close(accept(listener, NULL, NULL)));
}

static void ended_connections_do_not_use_up_the_ports(void **state)
{
	union address to = address_of("127.0.0.1", htons(OTHER_PORT));
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	assert_ok(bind(listener, &to.any, sizeof(to)));
	assert_ok(listen(listener, 1));
	for (int port = FIRST_EPHEMERAL; port <= LAST_EPHEMERAL; port++)
		connect_and_close(listener, &to, (in_port_t)port);
	assert_ok(close(listener));

	struct ids ids = ids_connected();

	send_between(ids.a->qp, ids.b->qp);
}

RUN_TESTS(TEST(ended_connections_do_not_use_up_the_ports))
