/* The messages in which --check and --fail tell the command what happened in a process. */
#pragma once

#define VB_MESSAGE_MAX 32768

/* A message is one datagram of fields, each a tag and a string. A repeat ends at its count. */
enum vb_field {
	VB_FIELD_TOKEN = 'T',
	VB_FIELD_KEY = 'K', /* the same for the same rule and places, in any process */
	VB_FIELD_COUNT = 'C',
	VB_FIELD_RULE = 'R', /* its number, the level and the flags */
	VB_FIELD_PROGRAM = 'P',
	VB_FIELD_TEXT = 'M',
	VB_FIELD_PLACE = 'S', /* what happened at the frames that follow */
	VB_FIELD_FRAME = 'F', /* a return address within a module, and the module's path */
	VB_FIELD_FIRED = 'X', /* a rule of --fail; it alone follows the token */
};
