#include "trace/formats.h"

#include <errno.h>
#include <string.h>

#define BLOCK_SECTION 0x0a0d0d0aU
#define BLOCK_INTERFACE 1U
#define BYTE_ORDER_MARK 0x1a2b3c4dU
#define LINK_RAW_IP 101
#define LINK_ERF 197 /* the only way in which Wireshark takes InfiniBand */
#define OPTION_NAME 2
#define OPTION_RESOLUTION 9
#define NANOSECONDS 9

struct section {
	uint32_t type, size, byte_order;
	uint16_t major, minor;
	uint32_t unknown_length[2];
	uint32_t size_again;
};

struct option {
	uint16_t code, size;
	char value[4];
};

struct interface {
	uint32_t type, size;
	uint16_t link, reserved;
	uint32_t longest_packet;
	struct option name, resolution;
	uint32_t end_of_options, size_again;
};

#define INTERFACE(link, name)                                                                      \
	{                                                                                          \
		BLOCK_INTERFACE, sizeof(struct interface), link, 0, 0,                             \
			{ OPTION_NAME, sizeof(name) - 1, name },                                   \
			{ OPTION_RESOLUTION, 1, { NANOSECONDS } }, 0, sizeof(struct interface)     \
	}

static const struct {
	struct section section;
	struct interface interfaces[2]; /* by vb_medium */
	uint32_t filler[5];
} capture_header = {
	{ BLOCK_SECTION,
	  sizeof(struct section),
	  BYTE_ORDER_MARK,
	  1,
	  0,
	  { ~0U, ~0U },
	  sizeof(struct section) },
	{ INTERFACE(LINK_RAW_IP, "ip"), INTERFACE(LINK_ERF, "ib") },
	{ VB_BLOCK_FILLER, sizeof(capture_header.filler), 0, 0, sizeof(capture_header.filler) },
};

_Static_assert(sizeof(capture_header) % VB_CAPTURE_GRAIN == 0, "the header ends on a grain");

static size_t make_capture_header(void *page)
{
	memcpy(page, &capture_header, sizeof(capture_header));
	return sizeof(capture_header);
}

/* Each event brings the comma before it, so one must be there from the start. */
static size_t make_trace_header(void *page)
{
	static const char first[] =
		"[{\"ph\":\"M\",\"name\":\"verbena\",\"pid\":0,\"tid\":0,\"ts\":0,\"args\":{}}\n";
	const size_t end = sizeof(VB_TRACE_END) - 1;

	memset(page, ' ', VB_FILE_PAGE);
	memcpy(page, first, sizeof(first) - 1);
	memcpy((char *)page + VB_FILE_PAGE - end, VB_TRACE_END, end);
	return VB_FILE_PAGE;
}

const struct vb_format vb_capture_format = { "capture", make_capture_header };
const struct vb_format vb_trace_format = { "trace", make_trace_header };

const char *vb_format_trouble(int error)
{
	if (error == -EPROTO)
		return "the file holds something else";
	return error == -ESPIPE || error == -ENODEV ? "it must be a regular file"
						    : strerror(-error);
}
