// How far a segment's result is from that of `reference`, and how far it may be.
#ifndef FR_REPORT_AGREEMENT_H
#define FR_REPORT_AGREEMENT_H

#include "session/session.h"

// Whether the option `precision` or a choice accepts less than float32.
bool fr_edition_is_lowered(const fr_edition *edition);
// The error that docs/partitioning.md defines. It is infinite unless all but the finite floats are equal.
double fr_error_between(const ferrule_value *got, const ferrule_value *expected, bool is_lowered);

#endif
