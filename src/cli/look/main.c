/* verbena-look ls|top [OPTION]...: the verbena command passes these two on to here. */
#include <stdlib.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/look/survey.h"

int main(int argc, char **argv)
{
	bool is_top = argc > 1 && strcmp(argv[1], "top") == 0;
	struct vb_survey_options options;

	if (!is_top && (argc < 2 || strcmp(argv[1], "ls") != 0))
		vb_die(VB_EXIT_USAGE, "this is part of `verbena ls` and `verbena top`");
	vb_survey_take_options(&options, argv + 2, is_top);
	if (is_top)
		vb_top(&options);
	else
		vb_ls(&options);
	return vb_finish_output();
}
