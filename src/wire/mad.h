/* The management datagrams (MADs) of the InfiniBand connection manager. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define VB_MAD_SIZE 256
#define VB_MAD_QPN 1
#define VB_MAD_QKEY 0x80010000U

/* Places in the MAD, in bytes. */
#define VB_MAD_TRANSACTION_AT 8
#define VB_MAD_ATTRIBUTE_AT 16
#define VB_MAD_BODY_AT 24
#define VB_MAD_FIRST_ID_AT VB_MAD_BODY_AT	 /* the sender's; in a SIDR_REP, the receiver's */
#define VB_MAD_SECOND_ID_AT (VB_MAD_BODY_AT + 4) /* the receiver's, in all that have two */
#define VB_MAD_SERVICE_AT (VB_MAD_BODY_AT + 12)	 /* a request's port space and port */

/* A number of up to 64 bits, placed as in the standard's tables. */
struct vb_mad_field {
	uint8_t byte; /* in the body */
	uint8_t bit;  /* from the top of that byte */
	uint8_t bits;
};

/* Clears the MAD, and writes its header. */
void vb_mad_start(uint8_t mad[VB_MAD_SIZE], uint16_t attribute, uint64_t transaction);
/* Whether the header is that of a message to a connection manager. */
bool vb_mad_is_cm(const uint8_t *mad, size_t size);

uint64_t vb_mad_get(const uint8_t mad[VB_MAD_SIZE], struct vb_mad_field field);
void vb_mad_put(uint8_t mad[VB_MAD_SIZE], struct vb_mad_field field, uint64_t value);
