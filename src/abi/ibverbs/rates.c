/* Conversions between a rate's code, its multiple of 2.5 Gb/s and its signalling rate. */
#include <infiniband/verbs.h>

#define NONE (-1)

/* Codes that older headers lack. */
#define RATE_800_GBPS ((enum ibv_rate)23)
#define RATE_1200_GBPS ((enum ibv_rate)24)

enum unit {
	MULTIPLE,
	MBPS,
	UNIT_COUNT,
};

/* rdma-core gives no multiple for the FDR and EDR rates. */
static const struct {
	enum ibv_rate code;
	int in[UNIT_COUNT];
} rates[] = {
	{ IBV_RATE_2_5_GBPS, { 1, 2500 } },	 { IBV_RATE_5_GBPS, { 2, 5000 } },
	{ IBV_RATE_10_GBPS, { 4, 10000 } },	 { IBV_RATE_14_GBPS, { NONE, 14062 } },
	{ IBV_RATE_20_GBPS, { 8, 20000 } },	 { IBV_RATE_25_GBPS, { NONE, 25781 } },
	{ IBV_RATE_28_GBPS, { 11, 28125 } },	 { IBV_RATE_30_GBPS, { 12, 30000 } },
	{ IBV_RATE_40_GBPS, { 16, 40000 } },	 { IBV_RATE_50_GBPS, { 20, 53125 } },
	{ IBV_RATE_56_GBPS, { NONE, 56250 } },	 { IBV_RATE_60_GBPS, { 24, 60000 } },
	{ IBV_RATE_80_GBPS, { 32, 80000 } },	 { IBV_RATE_100_GBPS, { NONE, 103125 } },
	{ IBV_RATE_112_GBPS, { NONE, 112500 } }, { IBV_RATE_120_GBPS, { 48, 120000 } },
	{ IBV_RATE_168_GBPS, { NONE, 168750 } }, { IBV_RATE_200_GBPS, { NONE, 206250 } },
	{ IBV_RATE_300_GBPS, { NONE, 309375 } }, { IBV_RATE_400_GBPS, { 160, 425000 } },
	{ IBV_RATE_600_GBPS, { 240, 637500 } },	 { RATE_800_GBPS, { 320, 850000 } },
	{ RATE_1200_GBPS, { 480, 1275000 } },
};

#define RATE_COUNT (sizeof(rates) / sizeof(rates[0]))

static int from_code(enum ibv_rate code, enum unit unit)
{
	for (size_t i = 0; i < RATE_COUNT; i++)
		if (rates[i].code == code)
			return rates[i].in[unit];
	return NONE;
}

static enum ibv_rate to_code(int value, enum unit unit)
{
	for (size_t i = 0; i < RATE_COUNT; i++)
		if (value != NONE && rates[i].in[unit] == value)
			return rates[i].code;
	return IBV_RATE_MAX;
}

int ibv_rate_to_mult(enum ibv_rate rate)
{
	return from_code(rate, MULTIPLE);
}

int ibv_rate_to_mbps(enum ibv_rate rate)
{
	return from_code(rate, MBPS);
}

enum ibv_rate mult_to_ibv_rate(int mult)
{
	return to_code(mult, MULTIPLE);
}

enum ibv_rate mbps_to_ibv_rate(int mbps)
{
	return to_code(mbps, MBPS);
}
