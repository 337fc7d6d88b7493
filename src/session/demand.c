#include "session/demand.h"

#include "graph/pointer_buffer.h"

size_t fr_step_wanted_outputs(const fr_step *step, const bool *needed, bool *wanted) {
    size_t count = 0;
    for (size_t i = 0; i < step->part->outputs.count; i++) {
        wanted[i] = step->outputs[i] != FR_NO_REGISTER && needed[step->outputs[i]];
        count += wanted[i];
    }
    return count;
}

// Marks the captures that one branch of an If needs, and leaves the other flags as they are.
static fr_status add_branch(const fr_plan *branch, const bool *wanted, bool *captures) {
    fr_buffer buffer;
    bool *needed = (bool *)fr_buffer_open(&buffer, fr_slots_for_flags((size_t)branch->register_count));
    FR_NEED(needed);
    fr_status status = fr_plan_find_demand(branch, wanted, false, needed);
    for (size_t i = 0; i < branch->graph->inputs.count; i++) captures[i] |= needed[i];
    fr_buffer_close(&buffer);
    return status;
}

// Clears the flags of the inputs that these of the step's outputs do without. Loop and Scan need all of theirs.
static fr_status drop_unread_inputs(const fr_step *step, const bool *wanted, bool *inputs) {
    if (step->slot) return fr_slot_drop_unread_inputs(step->slot, wanted, inputs);
    if (!step->bodies[1]) return NULL;
    bool *captures = memset(inputs + 1, false, (step->part->inputs.count - 1) * sizeof *inputs);
    FR_TRY(add_branch(step->bodies[0], wanted, captures));
    return add_branch(step->bodies[1], wanted, captures);
}

// `flags` is room for one for each of the step's outputs and inputs.
static fr_status follow_step(const fr_step *step, bool whole, bool *needed, bool *flags) {
    const fr_part *part = step->part;
    size_t count = fr_step_wanted_outputs(step, needed, flags);
    if (!count) return NULL;
    bool *inputs = memset(flags + part->outputs.count, true, part->inputs.count * sizeof *flags);
    if (!whole && count < part->outputs.count) FR_TRY(drop_unread_inputs(step, flags, inputs));
    for (size_t i = 0; i < part->inputs.count; i++) {
        if (inputs[i] && step->inputs[i] != FR_NO_REGISTER) needed[step->inputs[i]] = true;
    }
    return NULL;
}

fr_status fr_plan_find_demand(const fr_plan *plan, const bool *wanted, bool whole_steps, bool *needed) {
    for (size_t i = 0; i < plan->graph->outputs.count; i++) needed[plan->outputs[i]] |= wanted[i];
    fr_buffer buffer;
    bool *flags = (bool *)fr_buffer_open(&buffer, fr_slots_for_flags(plan->widest_step));
    FR_NEED(flags);
    fr_status status = NULL;
    for (size_t index = plan->step_count; !status && index-- > 0;)
        status = follow_step(&plan->steps[index], whole_steps, needed, flags);
    fr_buffer_close(&buffer);
    return status;
}
