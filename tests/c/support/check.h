// cmocka, with assertions on statuses.
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "ferrule/ferrule.h"

#define assert_ok(call) check_status(call, FERRULE_OK, "", __FILE__, __LINE__)
// The call fails with `code` and a message that contains `words`.
#define assert_fails(call, code, words) check_status(call, code, words, __FILE__, __LINE__)

void check_status(ferrule_status *status, ferrule_code code, const char *words, const char *file, int line);

#endif
