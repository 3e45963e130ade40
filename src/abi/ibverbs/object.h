/* What the verbs on every kind of object share. */
#pragma once

#include "abi/call.h"
#include "core/device.h"

/* Evaluates `call` under the lock, unless the context was only inherited through fork. */
#define VB_IN_CONTEXT(context, call) VB_LOCKED(vb_context_of(context)->inherited ? -EIO : (call))

/* Each CQ, QP and SRQ has a mutex, a condition and counts of acknowledged events. */
#define VB_ACKNOWLEDGE(object, counter, count)                                                     \
	do {                                                                                       \
		pthread_mutex_lock(&(object)->mutex);                                              \
		(object)->counter += (count);                                                      \
		pthread_cond_broadcast(&(object)->cond);                                           \
		pthread_mutex_unlock(&(object)->mutex);                                            \
	} while (0)

#define VB_AWAIT_ACKNOWLEDGED(object, counter, taken)                                              \
	do {                                                                                       \
		pthread_mutex_lock(&(object)->mutex);                                              \
		while ((object)->counter != (taken))                                               \
			pthread_cond_wait(&(object)->cond, &(object)->mutex);                      \
		pthread_mutex_unlock(&(object)->mutex);                                            \
	} while (0)

/* Calls that programs reach through the context rather than by name. */
struct ibv_qp *vb_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init);
