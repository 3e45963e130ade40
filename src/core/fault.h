#pragma once

/*
 * Why a responder did not carry out a request; a driver turns it into its protocol's answer.
 * After any but the first two, a reliable queue pair is in error, and has said why.
 */
enum vb_fault {
	VB_NO_FAULT,
	VB_FAULT_NO_RECEIVE,
	/* The requester's IBV_WC_REM_ACCESS_ERR, in the order of vb_denial. */
	VB_FAULT_KEY,
	VB_FAULT_PD,
	VB_FAULT_RIGHT,
	VB_FAULT_RANGE,
	VB_FAULT_UNMAPPED,
	/* IBV_WC_REM_INV_REQ_ERR */
	VB_FAULT_NOT_ENABLED,
	VB_FAULT_MISALIGNED,
	VB_FAULT_TOO_MANY_READS,
	VB_FAULT_TOO_LONG,
	VB_FAULT_MALFORMED,
	VB_FAULT_NO_SRQ,
	/* IBV_WC_REM_OP_ERR */
	VB_FAULT_RECEIVE_BUFFER,
	/* All that a NAK tells a requester of the first two kinds. */
	VB_FAULT_SOME_ACCESS,
	VB_FAULT_SOME_REQUEST,
	VB_FAULTS,
};
