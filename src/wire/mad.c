#include "wire/mad.h"

#include "wire/bytes.h"

/* The base version, the class and its version, and the method Send. */
static const uint8_t cm_send[] = { 1, 7, 2, 3 };

void vb_mad_start(uint8_t mad[VB_MAD_SIZE], uint16_t attribute, uint64_t transaction)
{
	memset(mad, 0, VB_MAD_SIZE);
	memcpy(mad, cm_send, sizeof(cm_send));
	vb_put_be64(mad + VB_MAD_TRANSACTION_AT, transaction);
	vb_put_be16(mad + VB_MAD_ATTRIBUTE_AT, attribute);
}

bool vb_mad_is_cm(const uint8_t *mad, size_t size)
{
	return size == VB_MAD_SIZE && !memcmp(mad, cm_send, sizeof(cm_send));
}

/* Every field lies within the eight bytes that start with its own. */
uint64_t vb_mad_get(const uint8_t mad[VB_MAD_SIZE], struct vb_mad_field field)
{
	return vb_get_be64(mad + VB_MAD_BODY_AT + field.byte) << field.bit >> (64 - field.bits);
}

void vb_mad_put(uint8_t mad[VB_MAD_SIZE], struct vb_mad_field field, uint64_t value)
{
	uint8_t *at = mad + VB_MAD_BODY_AT + field.byte;
	uint64_t change = (vb_mad_get(mad, field) ^ value) << (64 - field.bits) >> field.bit;

	vb_put_be64(at, vb_get_be64(at) ^ change);
}
