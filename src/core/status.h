#pragma once

#include <infiniband/verbs.h>

#include "util/compiler.h"

static inline const char *vb_status_name(enum ibv_wc_status status)
{
#define STATUS(name) [name] = #name
	static const char *const names[] = {
		STATUS(IBV_WC_LOC_LEN_ERR),	   STATUS(IBV_WC_LOC_QP_OP_ERR),
		STATUS(IBV_WC_LOC_EEC_OP_ERR),	   STATUS(IBV_WC_LOC_PROT_ERR),
		STATUS(IBV_WC_WR_FLUSH_ERR),	   STATUS(IBV_WC_MW_BIND_ERR),
		STATUS(IBV_WC_BAD_RESP_ERR),	   STATUS(IBV_WC_LOC_ACCESS_ERR),
		STATUS(IBV_WC_REM_INV_REQ_ERR),	   STATUS(IBV_WC_REM_ACCESS_ERR),
		STATUS(IBV_WC_REM_OP_ERR),	   STATUS(IBV_WC_RETRY_EXC_ERR),
		STATUS(IBV_WC_RNR_RETRY_EXC_ERR),  STATUS(IBV_WC_LOC_RDD_VIOL_ERR),
		STATUS(IBV_WC_REM_INV_RD_REQ_ERR), STATUS(IBV_WC_REM_ABORT_ERR),
		STATUS(IBV_WC_INV_EECN_ERR),	   STATUS(IBV_WC_INV_EEC_STATE_ERR),
		STATUS(IBV_WC_FATAL_ERR),	   STATUS(IBV_WC_RESP_TIMEOUT_ERR),
		STATUS(IBV_WC_GENERAL_ERR),	   STATUS(IBV_WC_SUCCESS),
	};
#undef STATUS
	return (size_t)status < vb_count_of(names) && names[status] ? names[status] : "an error";
}
