/* The contexts that ids share. */
#include <stdlib.h>

#include "abi/rdmacm/id.h"

static struct ibv_context *context_of(const struct vb_device *device)
{
	vb_enter();
	struct ibv_context *context = vb_cm_context(device);

	vb_leave();
	return context;
}

static int open_device(struct vb_device *device)
{
	if (context_of(device))
		return 0;
	struct ibv_context *context = ibv_open_device(&device->ibv);

	if (!context)
		return -errno;
	int error = VB_LOCKED(vb_cm_adopt_context(vb_context_of(context)));

	if (error)
		ibv_close_device(context);
	return error == -EEXIST ? 0 : error;
}

int vb_open_devices(void)
{
	struct vb_device *devices;
	int count = VB_LOCKED(vb_devices(&devices)), error = count < 0 ? count : -ENODEV;

	/* One device is enough. */
	for (int i = 0; i < count; i++) {
		int own = open_device(&devices[i]);

		error = error ? own : 0;
	}
	return error;
}

struct ibv_context **rdma_get_devices(int *num_devices)
{
	struct vb_device *devices;
	int error = vb_open_devices(), listed = 0;
	int count = error < 0 ? error : VB_LOCKED(vb_devices(&devices));
	struct ibv_context **list = count < 0 ? NULL : calloc((size_t)count + 1, sizeof(void *));

	for (int i = 0; list && i < count; i++) {
		list[listed] = VB_LOCKED(devices[i].removed) ? NULL : context_of(&devices[i]);
		listed += list[listed] != NULL;
	}
	if (num_devices)
		*num_devices = listed;
	return vb_as_null(count, list);
}

void rdma_free_devices(struct ibv_context **list)
{
	free(list);
}
