#include "core/window.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/hooks.h"
#include "core/log.h"
#include "core/qp.h"

#define TAG_MASK 0xffU

static struct vb_mw *window_of(struct vb_region *region)
{
	return region && region->is_window ? vb_container_of(region, struct vb_mw, region) : NULL;
}

static const struct vb_pd *domain_of(const struct vb_mw *mw)
{
	return vb_pd_of(mw->ibv.pd)->protection;
}

static void unbind(struct vb_mw *mw)
{
	if (!mw->mr)
		return;
	mw->mr->object.users--;
	mw->mr = NULL;
	vb_region_withdraw(mw->ibv.context, &mw->region);
}

static void discard_mw(struct vb_object *object)
{
	vb_mw_destroy(vb_container_of(object, struct vb_mw, object));
}

int vb_mw_create(struct vb_pd *pd, enum ibv_mw_type type, struct vb_mw **created)
{
	struct vb_context *context = vb_context_of(pd->ibv.context);

	if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
		return vb_refuse(EINVAL, "%d is not a type of memory window", type);
	int error = vb_object_admit(context, VB_MW);
	struct vb_mw *mw = error ? NULL : calloc(1, sizeof(*mw));

	if (!mw || vb_key_add(&mw->region)) {
		free(mw);
		return error ? error : -ENOMEM;
	}
	mw->region.is_window = true;
	mw->ibv = (struct ibv_mw){
		.context = pd->ibv.context,
		.pd = &pd->ibv,
		.rkey = mw->region.key,
		.handle = vb_object_add(context, &mw->object, VB_MW, discard_mw),
		.type = type,
	};
	pd->object.users++;
	vb_object_announce(&mw->object, mw);
	*created = mw;
	return 0;
}

int vb_mw_destroy(struct vb_mw *mw)
{
	vb_object_remove(vb_context_of(mw->ibv.context), &mw->object);
	unbind(mw);
	vb_key_remove(&mw->region);
	vb_pd_of(mw->ibv.pd)->object.users--;
	vb_handle_free(mw);
	return 0;
}

int vb_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *request)
{
	struct ibv_send_wr *bad, wr = {
		.wr_id = request->wr_id,
		.opcode = IBV_WR_BIND_MW,
		.send_flags = request->send_flags,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), request->bind_info },
	};
	int error = ibv_post_send(qp, &wr, &bad);

	if (!error)
		mw->rkey = wr.bind_mw.rkey;
	return error;
}

int vb_bind_describe(struct vb_bind *bind, const struct ibv_mw *mw, uint32_t key,
		     const struct ibv_mw_bind_info *info)
{
	if (!mw || (info->length && !info->mr))
		return vb_refuse(EINVAL, "a bind needs a window and a region");
	if (mw->type == IBV_MW_TYPE_1 && (info->mw_access_flags & IBV_ACCESS_ZERO_BASED))
		return vb_refuse(EINVAL, "a type 1 window cannot be zero-based");
	*bind = (struct vb_bind){
		.address = info->addr,
		.length = info->length,
		.window_key = mw->rkey,
		.region_key = info->mr ? info->mr->lkey : 0,
		.access = info->mw_access_flags,
		.tag = (uint8_t)key,
	};
	return 0;
}

static const char *check_region(const struct vb_region *region, const struct vb_pd *pd,
				const struct vb_bind *bind)
{
	if (!region || !region->pd)
		return "the region is not registered";
	if (region->pd != pd)
		return "the region belongs to another protection domain (PD)";
	if (!(region->access & IBV_ACCESS_MW_BIND))
		return "the region lacks IBV_ACCESS_MW_BIND";
	if (region->access & IBV_ACCESS_ZERO_BASED)
		return "the region is zero-based";
	if ((bind->access & VB_REMOTE_CHANGE) && !(region->access & IBV_ACCESS_LOCAL_WRITE))
		return "remote write or atomic access needs a region with IBV_ACCESS_LOCAL_WRITE";
	if (!vb_range_holds(region->iova, region->length, bind->address, bind->length))
		return "the range is not within the region";
	return NULL;
}

const char *vb_window_bind(const struct vb_qp *qp, const struct vb_bind *bind)
{
	struct vb_mw *mw = window_of(*vb_key_slot(bind->window_key));
	struct vb_region *region = vb_region_find(bind->region_key);

	if (!mw || (mw->region.key ^ bind->window_key) > TAG_MASK)
		return "the window has been freed";
	if (domain_of(mw) != qp->pd)
		return "the window belongs to another protection domain (PD)";
	if (mw->ibv.type == IBV_MW_TYPE_2 && mw->mr)
		return "a type 2 window must be invalidated before it is bound again";
	if (mw->ibv.type == IBV_MW_TYPE_2 && !bind->length)
		return "a type 2 window cannot be empty";
	const char *refusal = bind->length ? check_region(region, qp->pd, bind) : NULL;

	if (refusal)
		return refusal;
	unbind(mw);
	mw->region.key = (mw->region.key & ~TAG_MASK) | bind->tag;
	if (!bind->length)
		return NULL;
	mw->region.access = bind->access & VB_REMOTE_ACCESS;
	mw->region.iova = bind->access & IBV_ACCESS_ZERO_BASED ? 0 : bind->address;
	mw->region.length = bind->length;
	mw->region.memory = vb_region_at(region, bind->address);
	mw->qp_handle = qp->ibv.handle;
	mw->mr = vb_container_of(region, struct vb_mr, region);
	mw->mr->object.users++;
	return NULL;
}

static bool serves(const struct vb_mw *mw, const struct vb_qp *qp)
{
	return mw->ibv.type == IBV_MW_TYPE_1 || mw->qp_handle == qp->ibv.handle;
}

const char *vb_invalidate(const struct vb_qp *qp, uint32_t key)
{
	struct vb_region *region = vb_region_find(key);
	struct vb_mw *mw = window_of(region);

	if (!mw && (!region || !region->pd))
		return "it is not registered";
	if ((mw ? domain_of(mw) : region->pd) != qp->pd)
		return "it belongs to another protection domain (PD)";
	/* On iWARP alone, so can a region that gives remote access. */
	if (!mw && qp->driver->transport == IBV_TRANSPORT_IWARP &&
	    (region->access & VB_REMOTE_ACCESS)) {
		if (vb_container_of(region, struct vb_mr, region)->object.users)
			return "windows are bound to its region";
		vb_key_invalidate(key);
		vb_region_withdraw(qp->ibv.context, region);
		return NULL;
	}
	if (!mw || mw->ibv.type != IBV_MW_TYPE_2)
		return "it is not a type 2 window's";
	if (mw->mr && !serves(mw, qp))
		return "its window is bound to another QP";
	unbind(mw);
	return NULL;
}

char *vb_window_resolve(const struct vb_qp *qp, uint64_t address, uint64_t length, uint32_t key,
			unsigned int right)
{
	const struct vb_mw *mw = window_of(vb_region_find(key));

	if (!mw || !mw->mr || domain_of(mw) != qp->pd || !serves(mw, qp))
		return NULL;
	return vb_region_resolve(&mw->region, (struct vb_access){ address, length, key, right });
}

enum vb_denial vb_remote_access_explain(const struct vb_qp *qp, struct vb_access access,
					char cause[VB_CAUSE_MAX])
{
	const struct vb_mw *mw = window_of(vb_region_find(access.key));

	if (!mw)
		return vb_access_explain(qp->pd, access, cause);
	if (!mw->mr)
		return vb_access_deny(access, VB_DENIED_KEY, "names a window that is not bound",
				      cause);
	if (domain_of(mw) == qp->pd && !serves(mw, qp))
		return vb_access_deny(access, VB_DENIED_PD, "names a window bound to another QP",
				      cause);
	return vb_region_explain(&mw->region, domain_of(mw) == qp->pd, access, cause);
}
