// A signature for each segment, found without running anything by following shapes from nominal inputs.
#ifndef FR_REPORT_NOMINAL_SIGNATURES_H
#define FR_REPORT_NOMINAL_SIGNATURES_H

#include "session/plan.h"

// `signature` has a tensor for each input of the step's segment. The segment's shape rules may refuse it.
typedef fr_status (*fr_signature_fn)(fr_step *step, const fr_tensor *signature, void *context);

// Visits the plan's segments in order, those of bodies included.
fr_status fr_visit_nominal_signatures(const fr_plan *plan, fr_signature_fn visit, void *context);

#endif
