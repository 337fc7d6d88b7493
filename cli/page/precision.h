// The page's table of each layer's precision.
#ifndef FR_CLI_PAGE_PRECISION_H
#define FR_CLI_PAGE_PRECISION_H

#include <stdio.h>

#include "terminal.h"

// `precision` is that member of the report. Nothing is written for a session that lowers nothing.
void page_write_precision(FILE *out, const cJSON *precision);

#endif
