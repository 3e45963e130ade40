/* What the files of the checker share. Each turns some of the hooks into findings. */
#pragma once

#include "check/finding.h"
#include "check/ranges.h"
#include "cm/cm.h"
#include "core/hooks.h"
#include "core/receive.h"
#include "core/send.h"

struct vb_request;

/* A QP's or an SRQ's requests that have not completed, oldest first. */
struct vb_queue_record {
	struct vb_list sends, receives;
	unsigned int starts_delayed;
	struct vb_list delayed;
	const struct vb_locker *delayed_by;
	bool answered;	   /* a message has come since the last send was posted */
	uint64_t orphaned; /* the key of a provisional finding, if its id went first */
	uint64_t overflow; /* the key of a provisional finding */
	bool flush_noted;
	const struct vb_stack *connected, *last_done, *failed_at;
	const char *failed_in; /* the verb that put it into error, if one did */
};

struct vb_region_record {
	struct vb_range memory; /* empty if it is not the program's */
	struct vb_list buffers;
	struct vb_list holes;
	bool follows;
};

/* What is known of a handle, from its birth until its memory is given back. */
struct vb_record {
	RB_ENTRY(vb_record) by_handle;
	struct vb_list node; /* among the living, or in quarantine */
	void *handle, *memory;
	enum vb_object_kind kind;
	char name[32];
	uint64_t serial;
	bool internal, inherited, dead;
	const struct vb_stack *born, *died;
	const struct vb_locker *destroyer;

	struct vb_event_count {
		unsigned int taken, acknowledged;
		const struct vb_stack *taken_at;
		const struct vb_locker *taker;
	} events[VB_EVENT_KINDS];
	struct vb_blockage *blockage;

	/* An id and its destroyed QP, for as long as the id may point to that. */
	struct vb_record *estranged;
	union {
		struct vb_queue_record queues;
		struct vb_region_record region;
		struct {
			const struct vb_locker *poller;
			const struct vb_stack *stack;
			uint64_t tick;
		} polling;
		struct {
			const struct vb_locker *destroys_qp; /* within rdma_destroy_qp */
			const struct vb_stack *lost_qp;
		} id;
	};
};

/* observer.c */

int vb_check_start(const struct vb_config *config);
/* The call that this thread is in; its verb is NULL outside any. */
const struct vb_call *vb_current_call(void);
bool vb_current_verb_is(const char *verb);
/* The current call's stack, or NULL. */
const struct vb_stack *vb_current_stack(void);
/* Starts a finding at the current call. */
struct vb_finding vb_finding_here(enum vb_rule rule, enum vb_level level);

/* records.c */

extern struct vb_list vb_living;

/* Numbers births and posts, to tell what came before what. */
uint64_t vb_serial_next(void);
uint64_t vb_serial_now(void);
struct vb_record *vb_record_of(const void *handle);
struct vb_record *vb_record_add(enum vb_object_kind kind, void *handle);
void vb_record_bury(struct vb_record *record);
bool vb_record_keep(void *handle, void *memory);
/* A region that was deregistered lately. */
struct vb_record *vb_record_of_dead_key(uint32_t key);
/* Adds where it was destroyed, if it was, and where it was made. Does nothing with NULL. */
void vb_finding_history(struct vb_finding *finding, const struct vb_record *record);
void vb_records_forget(void);

/* lifetime.c */

/* Gives a negative errno for a handle that must not be used. */
int vb_lifetime_check(struct vb_record *record);
int vb_lifetime_check_null(void);
void vb_lifetime_event_taken(struct vb_cm_event *event);
void vb_lifetime_refused(const struct vb_record *parent, const char *why);
void vb_lifetime_ends(struct vb_record *record);
void vb_lifetime_qp_destroyed(struct vb_record *qp);
void vb_leaks_report(void);

/* requests.c */

/* One entry of a request's scatter list. */
struct vb_buffer {
	struct vb_range memory;
	struct vb_list in_region;
	struct vb_request *request;
	bool watched;
	uint64_t digest; /* while it is watched */
};

struct vb_request {
	struct vb_list node;
	struct vb_record *queue;
	const struct vb_stack *posted;
	const char *operation;
	uint64_t wr_id, serial, time;
	bool is_receive, is_sink, signaled;
	bool reported; /* so what follows from that is no news */
	const char *released_by;
	const struct vb_stack *released;
	unsigned int buffer_count;
	struct vb_buffer buffers[];
};

void vb_request_send_posted(struct vb_qp *qp, struct vb_send *send);
void vb_request_receive_posted(void *handle, struct vb_work_queue *queue,
			       struct vb_receive *receive);
void vb_request_send_done(struct vb_qp *qp, const struct vb_send *send, enum ibv_wc_status status);
void vb_request_completed(struct vb_cq *cq, struct vb_cqe *entry);
void vb_requests_drop(struct vb_record *queue);
/* The receive with this id that was posted first. */
struct vb_request *vb_request_find_receive(struct vb_qp *qp, uint64_t wr_id);
void vb_finding_request(struct vb_finding *finding, const struct vb_request *request);

/* contents.c */

void vb_contents_prepare(const struct vb_config *config);
void vb_contents_watch(struct vb_buffer *buffer);
void vb_contents_ignore(struct vb_buffer *buffer);
/* The device is done with the request's buffers. */
void vb_contents_verify(struct vb_request *request);
void vb_contents_device_writes(uintptr_t start, uintptr_t end);
void vb_contents_delay_start(struct vb_record *record, struct vb_send *send);
/* Starts what this thread's posts have left waiting, or with `all` any thread's. */
void vb_contents_start_delayed(bool all);
void vb_contents_forget(void);

/* regions.c */

void vb_region_born(struct vb_record *record);
void vb_region_deregistering(struct vb_record *record);
void vb_region_dies(struct vb_record *record);
struct vb_record *vb_region_record(uint32_t key);
/* Returns whether it has reported an access to pages that are gone. */
bool vb_region_check_pages(const struct vb_record *record, uintptr_t start, uintptr_t end,
			   const struct vb_request *request);
void vb_region_accessed(const struct vb_access *access, char *memory);
/* The device has come to a receive whose buffer was released. */
void vb_region_receive_used(struct vb_request *request);
void vb_regions_forget(void);

/* faults.c */

void vb_fault_denied(const struct vb_access *access, int denial, const char *cause);
void vb_fault_failed(struct vb_qp *qp, enum ibv_wc_status status, const struct vb_send *send);
void vb_fault_mismatched(struct vb_qp *qp, const char *why);
void vb_fault_ring_misused(struct vb_qp *qp, enum vb_ring_fault fault, const char *why);
void vb_fault_overrun(struct vb_cq *cq, const struct vb_cqe *lost);
void vb_fault_flushed(struct vb_record *record);
void vb_fault_polled(struct vb_cq *cq, struct ibv_wc *wc, int count);
/* Returns whether it has reported more than a full queue. */
bool vb_fault_send_queue_full(struct vb_record *record);
void vb_fault_send_accepted(struct vb_record *record);

/* events.c */

void vb_events_taken(enum vb_event_kind kind, void *handle);
void vb_events_cm_taken(struct vb_cm_event *event);
/* Gives -EINVAL unless the program holds such an event. */
int vb_events_check_cm(const void *event);
void vb_events_count_acknowledged(enum vb_event_kind kind, void *handle, unsigned int count);
/* The current call goes on to wait until the object's events are acknowledged. */
void vb_events_awaited(struct vb_record *record);

/* waits.c */

/* The program or a peer has done something, so no wait has been hopeless for long. */
void vb_waits_stir(void);
void vb_wait_begins(struct vb_record *record, const struct vb_call *call);
void vb_wait_ends(void);
void vb_wait_polls(struct vb_record *cq);
void vb_waits_forget(void);
