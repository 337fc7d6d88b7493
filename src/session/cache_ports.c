#include "session/cache_ports.h"

static const fr_cache_port dense = {.present = -1}, unread = {.present = -1, .only_shaped = true};

static fr_status port_of_register(const fr_plan *plan, int number, fr_cache_port *port);

static bool writes(const fr_cache_port *port) {
    return !port->only_shaped && port->use != FR_PAGES_READ_ONLY;
}

// What holds of an input that is used in both ways. `exclusive` says that only one of them happens in a run.
static fr_cache_port combine(fr_cache_port a, fr_cache_port b, bool exclusive) {
    if (a.present >= 0 && b.present >= 0 && a.present != b.present) return dense;
    fr_cache_port both = a.only_shaped ? b : a;
    both.present = a.present >= 0 ? a.present : b.present;
    if (a.only_shaped || b.only_shaped) return both;
    if (!exclusive && (writes(&a) || writes(&b))) return dense;
    if (a.use != b.use || a.holds_keys != b.holds_keys) both.use = FR_NO_PAGES;
    both.in_place = a.in_place && b.in_place;
    return both;
}

// Its `present` is an output of the step.
static fr_status port_of_step(const fr_step *step, size_t input, fr_cache_port *port) {
    *port = dense;
    if (step->slot) {
        const fr_cache_input *inputs;
        FR_TRY(fr_slot_cache_inputs(step->slot, &inputs));
        if (inputs) *port = inputs[input].port;
    } else if (fr_node_is(step->part->control, OP_If) && input > 0) {
        fr_cache_port other;
        FR_TRY(port_of_register(step->bodies[0], (int)input - 1, port));
        FR_TRY(port_of_register(step->bodies[1], (int)input - 1, &other));
        *port = combine(*port, other, true);
    }
    return NULL;
}

static bool is_read_by_a_step(const fr_plan *plan, int number) {
    for (const fr_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (size_t i = 0; i < step->part->inputs.count; i++) {
            if (step->inputs[i] == number) return true;
        }
    }
    return false;
}

// Makes `present` the output of the plan that the register is, if any.
static fr_cache_port leave_plan(const fr_plan *plan, int number, fr_cache_port port) {
    port.present = -1;
    for (size_t i = 0; i < plan->graph->outputs.count; i++) {
        if (plan->outputs[i] != number) continue;
        if (port.present >= 0) return dense;
        port.present = (int)i;
    }
    port.in_place &= port.present >= 0;
    return port;
}

// Its `present` is an output of the plan. An input that is passed straight to an output has that as its present.
static fr_status port_of_register(const fr_plan *plan, int number, fr_cache_port *port) {
    *port = leave_plan(plan, number, unread);
    bool is_output = port->present >= 0;
    for (const fr_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (size_t i = 0; i < step->part->inputs.count; i++) {
            if (step->inputs[i] != number) continue;
            fr_cache_port use;
            FR_TRY(port_of_step(step, i, &use));
            bool has_present = use.present >= 0 && (size_t)use.present < step->part->outputs.count;
            int present = has_present ? step->outputs[use.present] : FR_NO_REGISTER;
            if (has_present && is_read_by_a_step(plan, present)) use = (fr_cache_port){.in_place = use.in_place};
            *port = is_output && writes(&use) ? dense : combine(*port, leave_plan(plan, present, use), false);
        }
    }
    return NULL;
}

fr_status fr_edition_cache_ports(fr_edition *edition, const fr_cache_port **ports) {
    fr_program *program = edition->program;
    if ((*ports = program->cache_ports)) return NULL;
    size_t count = edition->session->model->inputs.count;
    fr_cache_port *found = fr_alloc(count, sizeof *found), *earlier = NULL;
    FR_NEED(found);
    fr_status status = NULL;
    for (size_t i = 0; !status && i < count; i++) {
        status = port_of_register(program->plan, (int)i, &found[i]);
        if (!writes(&found[i])) found[i].present = -1;
    }
    if (status || !atomic_compare_exchange_strong(&program->cache_ports, &earlier, found)) fr_free(found);
    *ports = program->cache_ports;
    return status;
}
