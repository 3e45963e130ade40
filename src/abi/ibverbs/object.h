/* What the verbs on every kind of object share. */
#pragma once

#include "abi/call.h"
#include "core/device.h"

/* Evaluates `call` under the lock, unless the context was only inherited through fork. */
#define VB_NAMED(name, handle, context, call)                                                      \
	VB_VERB(name, handle, vb_context_of(context)->inherited ? -EIO : (call))
#define VB_IN_CONTEXT(context, call) VB_NAMED(__func__, context, context, call)
#define VB_ON(object, call) VB_NAMED(__func__, object, (object)->context, call)

#define VB_ACKNOWLEDGE(kind, object, counter, count)                                               \
	do {                                                                                       \
		VB_TELL_ACKNOWLEDGED(kind, object, count);                                         \
		VB_COUNT_ACKNOWLEDGED(object, counter, count);                                     \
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
void vb_offer_memory_verbs(struct verbs_context *verbs);
void vb_offer_qp_verbs(struct verbs_context *verbs);
void vb_offer_xrc_verbs(struct verbs_context *verbs);
