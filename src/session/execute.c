#include "session/execute.h"

#include "graph/demand.h"
#include "graph/pointer_buffer.h"
#include "session/demand.h"

// One pass through a plan. Registers before `first_computed` borrow their values, and the rest own them.
typedef struct frame {
    const fr_plan *plan;
    const fr_execution *execution;
    ferrule_value **registers;
    ferrule_value **destinations;  // by register; NULL if there are none
    ferrule_value **arguments;     // of the step in hand: its inputs, its outputs, then its destinations
    bool *needed, *results_wanted; // by register, and for the step in hand; NULL if every output is wanted
    bool *stays, *results_stay;    // by register, and for the step in hand; NULL if all is to be on the host
} frame;

ferrule_value fr_unfed_input = {.references = 1, .kind = FERRULE_OPTIONAL, .borrowed = true};

static fr_status check_fed(const ferrule_value *value, const fr_edge *edge) {
    if (value != &fr_unfed_input) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "input '%s' is None, but this run reads it", edge->name);
}

// A backend that gave the wrong type would have the next one misread memory.
static fr_status check_results(const fr_step *step, ferrule_value *const *results) {
    for (size_t i = 0; i < step->part->outputs.count; i++) {
        const fr_edge *edge = step->part->outputs.items[i];
        if (!results[i] || edge->type.kind != FERRULE_TENSOR || !edge->type.dtype) continue;
        if (results[i]->kind == FERRULE_TENSOR && results[i]->tensor.dtype == edge->type.dtype) continue;
        return fr_error(FERRULE_BACKEND_ERROR, "%s gave '%s' as %s, not as %s", step->part->segment.name, edge->name,
                        results[i]->kind == FERRULE_TENSOR ? ferrule_dtype_name(results[i]->tensor.dtype)
                                                           : "a container",
                        ferrule_dtype_name(edge->type.dtype));
    }
    return NULL;
}

static fr_status run_segment(const frame *now, const fr_step *step, const fr_plan_call *call) {
    const fr_execution *execution = now->execution;
    for (size_t i = 0; call->wanted && i < step->part->inputs.count; i++) {
        if (!now->arguments[i]) now->arguments[i] = &fr_absent_input;
    }
    ferrule_run run = {.inputs = now->arguments,
                       .outputs = call->outputs,
                       .destinations = call->destinations,
                       .stays = call->stays,
                       .wanted = call->wanted,
                       .input_count = step->part->inputs.count,
                       .output_count = step->part->outputs.count,
                       .stop = execution->stop,
                       .timeline = execution->timeline,
                       .plain_time = execution->plain_time,
                       .trace = execution->trace};
    if (run.trace) run.trace->segment = step->part->segment.name;
    FR_TRY(execution->run_segment ? execution->run_segment(execution->context, step, &run)
                                  : fr_slot_run(step->slot, &run));
    return check_results(step, call->outputs);
}

// Swaps host copies in for the arguments that need them. Those that then differ from their registers are references.
static fr_status fetch_arguments(const frame *now, const fr_step *step) {
    for (size_t i = 0; i < step->part->inputs.count; i++) {
        const ferrule_value *argument = now->arguments[i];
        if (!argument || !argument->place.space || !fr_step_reads_on_host(step, i)) continue;
        FR_TRY(fr_value_copy_to(NULL, argument, &now->arguments[i]));
    }
    return NULL;
}

static void drop_fetched_arguments(const frame *now, const fr_step *step) {
    for (size_t i = 0; i < step->part->inputs.count; i++) {
        ferrule_value *argument = now->arguments[i];
        if (argument && argument != &fr_absent_input && argument != now->registers[step->inputs[i]])
            ferrule_value_release(argument);
    }
}

static fr_status run_step(const frame *now, const fr_step *step) {
    const fr_part *part = step->part;
    const bool *wanted = NULL;
    if (now->needed) {
        size_t count = fr_step_wanted_outputs(step, now->needed, now->results_wanted);
        if (!count) return NULL;
        if (count < part->outputs.count && !now->execution->whole_steps) wanted = now->results_wanted;
    }
    FR_TRY(fr_stop_check(now->execution->stop));
    for (size_t i = 0; i < part->inputs.count; i++) {
        now->arguments[i] = step->inputs[i] == FR_NO_REGISTER ? NULL : now->registers[step->inputs[i]];
        bool is_for_branches = step->bodies[1] && i > 0;
        if (now->arguments[i] != &fr_unfed_input || is_for_branches) continue;
        if (!now->needed || now->needed[step->inputs[i]]) return check_fed(now->arguments[i], part->inputs.items[i]);
        now->arguments[i] = NULL;
    }
    ferrule_value **results = now->arguments + part->inputs.count;
    for (size_t i = 0; i < part->outputs.count; i++) results[i] = NULL;
    for (size_t i = 0; now->stays && i < part->outputs.count; i++) {
        now->results_stay[i] = step->outputs[i] != FR_NO_REGISTER && now->stays[step->outputs[i]];
    }
    ferrule_value **destinations = now->destinations ? results + part->outputs.count : NULL;
    for (size_t i = 0; destinations && i < part->outputs.count; i++)
        destinations[i] = step->outputs[i] == FR_NO_REGISTER ? NULL : now->destinations[step->outputs[i]];
    fr_status status = fetch_arguments(now, step);
    fr_plan_call call = {now->arguments, results, destinations, wanted, now->results_stay};
    if (!status) status = part->control ? fr_control_run(step, now->execution, &call) : run_segment(now, step, &call);
    drop_fetched_arguments(now, step);
    for (size_t i = 0; i < part->outputs.count; i++) {
        if (step->outputs[i] == FR_NO_REGISTER) {
            ferrule_value_release(results[i]);
        } else {
            now->registers[step->outputs[i]] = results[i];
        }
    }
    return status;
}

static fr_status run_steps(const frame *now) {
    for (size_t index = 0; index < now->plan->step_count; index++) {
        const fr_step *step = &now->plan->steps[index];
        FR_TRY(run_step(now, step));
        for (int i = 0; i < step->last_use_count; i++) fr_values_clear(&now->registers[step->last_uses[i]], 1);
    }
    return NULL;
}

// `flags` is room for one for each register, and then for a step's.
static void choose_what_stays(frame *now, const bool *outputs_stay, bool *flags) {
    const fr_plan *plan = now->plan;
    now->stays = memcpy(flags, plan->stays, (size_t)plan->register_count * sizeof *flags);
    now->results_stay = flags + plan->register_count;
    for (size_t i = 0; outputs_stay && i < plan->graph->outputs.count; i++) flags[plan->outputs[i]] |= outputs_stay[i];
}

fr_status fr_plan_run(const fr_plan *plan, const fr_execution *execution, const fr_plan_call *call) {
    size_t register_count = (size_t)plan->register_count;
    size_t input_count = plan->graph->inputs.count, output_count = plan->graph->outputs.count;
    size_t destination_slots = call->destinations ? register_count : 0;
    // Whatever stands in for the slots reads their results.
    size_t stay_flags = plan->stays && !execution->run_segment ? register_count + plan->widest_step : 0;
    size_t flag_slots = fr_slots_for_flags(stay_flags + (call->wanted ? register_count + plan->widest_step : 0));
    fr_buffer buffer;
    ferrule_value **registers =
        fr_buffer_open(&buffer, register_count + destination_slots + flag_slots + 2 * plan->widest_step);
    FR_NEED(registers);
    frame now = {plan, execution, registers, .arguments = registers + register_count + destination_slots + flag_slots};
    for (size_t i = 0; i < input_count; i++) registers[i] = call->inputs[i];
    for (size_t i = 0; i < plan->constants.count; i++) registers[input_count + i] = plan->constants.items[i];
    if (call->destinations) {
        now.destinations = registers + register_count;
        for (size_t i = 0; i < output_count; i++) {
            if (call->destinations[i]) now.destinations[plan->outputs[i]] = call->destinations[i];
        }
    }
    bool *flags = (bool *)(registers + register_count + destination_slots);
    if (stay_flags) choose_what_stays(&now, call->stays, flags);
    fr_status status = NULL;
    if (call->wanted) {
        now.needed = flags + stay_flags;
        now.results_wanted = now.needed + register_count;
        status = fr_plan_find_demand(plan, call->wanted, execution->whole_steps, now.needed);
    }

    if (!status) status = run_steps(&now);
    for (size_t i = 0; i < output_count && !status; i++) {
        if (!call->wanted || call->wanted[i])
            status = check_fed(registers[plan->outputs[i]], plan->graph->outputs.items[i]);
    }
    for (size_t i = 0; i < output_count; i++) {
        bool given = !status && (!call->wanted || call->wanted[i]);
        call->outputs[i] = given ? ferrule_value_retain(registers[plan->outputs[i]]) : NULL;
    }
    fr_values_clear(registers + plan->first_computed, register_count - (size_t)plan->first_computed);
    fr_buffer_close(&buffer);
    return status;
}
