// What the writer and the reader of choices agree on.
#ifndef FR_CHOICES_JSON_H
#define FR_CHOICES_JSON_H

#include "choices/choices.h"
#include "graph/json_numbers.h"

#define CHOICES_VERSION 1
#define STATISTIC_COUNT 4

static const char *const statistic_names[STATISTIC_COUNT] = {"lowest", "highest", "mean", "rms"};

#endif
