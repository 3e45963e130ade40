/* XRC domains, and the numbered SRQs in them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/xrc.h"
#include "os/fd.h"
#include "os/file_mark.h"
#include "os/random.h"

#define SRQS (1U << VB_XRC_SRQ_BITS)
#define DOMAIN_MASK (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS)
#define SRQ_MASK                                                                                   \
	(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD |                  \
	 IBV_SRQ_INIT_ATTR_CQ)

static struct vb_list domains = VB_LIST_INIT(domains);
static struct vb_srq **srqs; /* by the low bits of their numbers, while there are any */
static uint32_t srq_count, last_index;

struct vb_xrc_domain *vb_xrc_domain_find(const struct vb_device *device,
					 struct vb_xrc_identity identity)
{
	vb_list_each(domain, &domains, struct vb_xrc_domain, node)
		if (domain->device == device && domain->identity.file == identity.file &&
		    domain->identity.file_system == identity.file_system)
			return domain;
	return NULL;
}

struct ibv_context *vb_xrc_domain_context(const struct vb_xrc_domain *domain)
{
	return vb_container_of(domain->openings.next, struct vb_xrcd, opening)->ibv.context;
}

static int check_flags(int flags, bool exists)
{
	if (exists && (flags & O_EXCL))
		return vb_refuse(EINVAL, "with O_EXCL, the file must have no XRC domain yet");
	if (!exists && !(flags & O_CREAT))
		return vb_refuse(EAGAIN, "without O_CREAT, the file must have an XRC domain");
	return 0;
}

/* Processes share a domain only if they share its fabric and its device. */
static uint32_t mark_of(const struct vb_device *device)
{
	uint32_t mark = (uint32_t)vb_device_guid(device->config->kind, device->index);

	for (const char *letter = vb_process_config()->fabric; *letter; letter++)
		mark = mark * 31 + (uint8_t)*letter;
	return mark;
}

static int join_file(struct vb_xrc_domain *domain, const struct ibv_xrcd_init_attr *attr)
{
	bool shared = false;

	if (attr->fd == -1)
		return check_flags(attr->oflags, false);
	domain->fd = vb_file_mark(attr->fd, mark_of(domain->device), &shared);
	return domain->fd < 0 ? domain->fd : check_flags(attr->oflags, shared);
}

static int get_domain(struct vb_device *device, const struct ibv_xrcd_init_attr *attr,
		      struct vb_xrc_domain **found)
{
	struct stat file = { .st_ino = vb_random() };

	if (attr->fd != -1 && fstat(attr->fd, &file))
		return vb_refuse(EBADF, "%d is no open descriptor", attr->fd);
	struct vb_xrc_identity identity = { file.st_dev, file.st_ino };

	*found = vb_xrc_domain_find(device, identity);
	if (*found)
		return check_flags(attr->oflags, true);
	struct vb_xrc_domain *domain = malloc(sizeof(*domain));

	if (!domain)
		return -ENOMEM;
	*domain = (struct vb_xrc_domain){ .device = device, .identity = identity, .fd = -1 };
	int error = join_file(domain, attr);

	if (error) {
		vb_fd_close(domain->fd);
		free(domain);
		return error;
	}
	vb_list_init(&domain->openings);
	vb_list_init(&domain->targets);
	vb_list_append(&domains, &domain->node);
	*found = domain;
	return 0;
}

static void discard_xrcd(struct vb_object *object)
{
	vb_xrcd_close(vb_container_of(object, struct vb_xrcd, object));
}

int vb_xrcd_open(struct vb_context *context, const struct ibv_xrcd_init_attr *attr,
		 struct vb_xrcd **opened)
{
	if (!(context->device->attr.device_cap_flags & IBV_DEVICE_XRC))
		return vb_refuse(EOPNOTSUPP, "%s has no XRC", context->device->ibv.name);
	if (attr->comp_mask != DOMAIN_MASK)
		return vb_refuse(EINVAL, "an XRC domain needs a descriptor, or -1, and flags");
	struct vb_xrcd *xrcd = calloc(1, sizeof(*xrcd));
	int error = xrcd ? get_domain(context->device, attr, &xrcd->domain) : -ENOMEM;

	if (error) {
		free(xrcd);
		return error;
	}
	xrcd->ibv.context = &context->verbs.context;
	vb_list_append(&xrcd->domain->openings, &xrcd->opening);
	vb_object_add(context, &xrcd->object, VB_XRCD, discard_xrcd);
	vb_object_announce(&xrcd->object, xrcd);
	*opened = xrcd;
	return 0;
}

int vb_xrcd_close(struct vb_xrcd *xrcd)
{
	struct vb_xrc_domain *domain = xrcd->domain;
	int error = vb_object_remove(vb_context_of(xrcd->ibv.context), &xrcd->object);

	if (error)
		return error;
	vb_list_remove(&xrcd->opening);
	bool last = vb_list_empty(&domain->openings);

	vb_list_each(target, &domain->targets, struct vb_qp, xrc.node) {
		if (last)
			vb_xrc_target_destroy(target);
		else
			target->ibv.context = vb_xrc_domain_context(domain);
	}
	if (last) {
		vb_list_remove(&domain->node);
		vb_fd_close(domain->fd);
		free(domain);
	}
	vb_handle_free(xrcd);
	return 0;
}

static int check_srq(struct vb_context *context, const struct ibv_srq_init_attr_ex *init)
{
	const struct ibv_context *owner = &context->verbs.context;

	if ((init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) && init->srq_type == IBV_SRQT_TM)
		return vb_refuse(EOPNOTSUPP, "%s has no tag matching", context->device->ibv.name);
	if (init->comp_mask != SRQ_MASK || init->srq_type != IBV_SRQT_XRC || !init->pd ||
	    !init->xrcd || !init->cq || init->pd->context != owner ||
	    init->xrcd->context != owner || init->cq->context != owner)
		return vb_refuse(EINVAL, "an XRC SRQ needs a PD, a domain and a CQ of its context");
	if (srq_count == SRQS)
		return vb_refuse(ENOMEM, "a process can have %u XRC SRQs", SRQS);
	return 0;
}

static void count_srq(int change)
{
	srq_count += (uint32_t)change;
	if (srq_count)
		return;
	free(srqs);
	srqs = NULL;
}

int vb_xrc_srq_create(struct vb_context *context, struct ibv_srq_init_attr_ex *init,
		      struct vb_srq **created)
{
	struct ibv_srq_init_attr plain = { init->srq_context, init->attr };
	int error = check_srq(context, init);

	if (error)
		return error;
	if (!srqs)
		srqs = calloc(SRQS, sizeof(void *));
	if (!srqs)
		return -ENOMEM;
	error = vb_srq_create(vb_pd_of(init->pd), &plain, created);
	if (error) {
		count_srq(0);
		return error;
	}
	srq_count++;
	struct vb_srq *srq = *created;

	do
		last_index = (last_index + 1) % SRQS;
	while (srqs[last_index]);
	srqs[last_index] = srq;
	srq->number = context->device->driver->first_srq_number(context->device) | last_index;
	srq->xrcd = vb_xrcd_of(init->xrcd);
	srq->cq = vb_cq_of(init->cq);
	srq->xrcd->object.users++;
	srq->cq->object.users++;
	init->attr = plain.attr;
	return 0;
}

void vb_xrc_srq_remove(struct vb_srq *srq)
{
	struct vb_device *device = srq->xrcd->domain->device;

	vb_list_each(target, &srq->xrcd->domain->targets, struct vb_qp, xrc.node) {
		if (target->srq != srq)
			continue;
		if (target->receiving)
			vb_qp_fail(target, IBV_EVENT_QP_FATAL,
				   "SRQ %#x was destroyed in the middle of a message", srq->number);
		vb_xrc_deselect(target);
	}
	/* A peer's right to write came by way of this SRQ's PD. */
	if (device->driver->revoke)
		device->driver->revoke(device);
	vb_cq_purge_queue(srq->cq, &srq->rq.freed);
	srq->cq->object.users--;
	srq->xrcd->object.users--;
	srqs[srq->number % SRQS] = NULL;
	count_srq(-1);
}

struct vb_srq *vb_xrc_srq_find(uint32_t number)
{
	struct vb_srq *srq = srqs ? srqs[number % SRQS] : NULL;

	return srq && srq->number == number ? srq : NULL;
}

void vb_xrc_forget(void)
{
	vb_process_abandon(srqs);
	srqs = NULL;
	srq_count = 0;
	vb_list_init(&domains);
}
