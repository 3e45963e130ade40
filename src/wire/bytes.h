/* Numbers in packets, at any alignment. Big-endian, apart from the CRCs. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define VB_ACCESSORS(order, bits)                                                                  \
	static inline uint##bits##_t vb_get_##order##bits(const void *at)                          \
	{                                                                                          \
		uint##bits##_t value;                                                              \
                                                                                                   \
		memcpy(&value, at, sizeof(value));                                                 \
		return order##bits##toh(value);                                                    \
	}                                                                                          \
	static inline void vb_put_##order##bits(void *at, uint##bits##_t value)                    \
	{                                                                                          \
		value = hto##order##bits(value);                                                   \
		memcpy(at, &value, sizeof(value));                                                 \
	}

/* vb_get_be16(at), vb_put_be16(at, value) and so on. */
VB_ACCESSORS(be, 16)
VB_ACCESSORS(be, 32)
VB_ACCESSORS(be, 64)
VB_ACCESSORS(le, 32)

static inline uint32_t vb_get_be24(const uint8_t *at)
{
	return (uint32_t)at[0] << 16 | vb_get_be16(at + 1);
}

static inline void vb_put_be24(uint8_t *at, uint32_t value)
{
	at[0] = (uint8_t)(value >> 16);
	vb_put_be16(at + 1, (uint16_t)value);
}
