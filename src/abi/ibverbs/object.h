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

/* Each fills in its file's calls that programs reach through the context rather than by name. */
void vb_offer_cq_verbs(struct verbs_context *verbs);
void vb_offer_domain_verbs(struct verbs_context *verbs);
void vb_offer_qp_verbs(struct verbs_context *verbs);
