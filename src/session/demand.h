// Following demand back through a plan, from the outputs that a run wants.
#ifndef FR_SESSION_DEMAND_H
#define FR_SESSION_DEMAND_H

#include "session/plan.h"

// Marks the registers that the wanted outputs need. `needed` has a flag for each register, all false. With
// `whole_steps`, a step that gives any of them needs all its inputs.
fr_status fr_plan_find_demand(const fr_plan *plan, const bool *wanted, bool whole_steps, bool *needed);

// Sets a flag for each of the step's outputs to whether its register is needed, and returns how many are.
size_t fr_step_wanted_outputs(const fr_step *step, const bool *needed, bool *wanted);

#endif
