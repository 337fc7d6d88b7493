// The page that `ferrule explain --html` writes. It has no script, and refers to nothing outside itself.
#ifndef FR_CLI_PAGE_H
#define FR_CLI_PAGE_H

#include "steps.h"

// `measured` says how the steps were timed, or is NULL if they were not.
void page_save(const char *path, const char *title, ferrule_session *session, step_list steps, const char *measured);

#endif
