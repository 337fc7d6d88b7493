#include "session/plan.h"

typedef struct planner {
    fr_program *program;
    fr_cache *cache;
    fr_plan *plan;
    int *registers; // by edge id, one more than its register; 0 if it has none
} planner;

static fr_status make_plan(fr_program *program, fr_cache *cache, const fr_partition *partition, fr_plan **plan);

static fr_status load_constants(planner *work, const fr_edge_list *edges) {
    for (size_t i = 0; i < edges->count; i++) {
        const fr_edge *edge = edges->items[i];
        if (!edge || !edge->weight || work->registers[edge->id]) continue;
        FR_NEED(FR_PUSH(&work->program->arena, work->plan->constants, NULL));
        FR_TRY(ferrule_weight_load(edge->weight, &work->plan->constants.items[work->plan->constants.count - 1]));
        work->registers[edge->id] = ++work->plan->register_count;
    }
    return NULL;
}

// Edges that have no register yet get the next ones.
static fr_status assign_registers(planner *work, const fr_edge_list *edges, int **registers) {
    FR_NEED(*registers = fr_arena_alloc(&work->program->arena, edges->count, sizeof **registers));
    for (size_t i = 0; i < edges->count; i++) {
        const fr_edge *edge = edges->items[i];
        if (edge && !work->registers[edge->id]) work->registers[edge->id] = ++work->plan->register_count;
        (*registers)[i] = edge ? work->registers[edge->id] - 1 : FR_NO_REGISTER;
    }
    return NULL;
}

static void note_last_uses(const fr_plan *plan, fr_step *step, const int *registers, size_t count, bool *read_later) {
    for (size_t i = 0; i < count; i++) {
        if (registers[i] < plan->first_computed || read_later[registers[i]]) continue;
        read_later[registers[i]] = true;
        step->last_uses[step->last_use_count++] = registers[i];
    }
}

static fr_status find_last_uses(fr_arena *arena, fr_plan *plan) {
    bool *read_later = fr_arena_alloc(arena, (size_t)plan->register_count, sizeof *read_later);
    FR_NEED(read_later);
    for (size_t i = 0; i < plan->graph->outputs.count; i++) read_later[plan->outputs[i]] = true;
    for (size_t index = plan->step_count; index-- > 0;) {
        fr_step *step = &plan->steps[index];
        size_t input_count = step->part->inputs.count, output_count = step->part->outputs.count;
        FR_NEED(step->last_uses = fr_arena_alloc(arena, input_count + output_count, sizeof *step->last_uses));
        note_last_uses(plan, step, step->inputs, input_count, read_later);
        note_last_uses(plan, step, step->outputs, output_count, read_later);
        if (input_count + output_count > plan->widest_step) plan->widest_step = input_count + output_count;
    }
    return NULL;
}

bool fr_step_reads_on_host(const fr_step *step, size_t input) {
    const fr_node *control = step->part->control;
    if (!control) return step->part->segment.keyed_inputs[input];
    if (step->bodies[1]) return input == 0;
    return input < (size_t)(fr_node_is(control, OP_Loop) ? 2 : control->input_count - control->capture_count);
}

static bool has_device_memory(const fr_step *step) {
    if (!step->part->control) return step->part->segment.candidates[0]->space;
    return step->bodies[0]->stays || (step->bodies[1] && step->bodies[1]->stays);
}

// The last inputs of control flow are the last inputs of its bodies.
static bool reads_on_device(const fr_step *step, size_t input) {
    if (!has_device_memory(step) || fr_step_reads_on_host(step, input)) return false;
    size_t from_end = step->part->inputs.count - input;
    for (int i = 0; i < FR_MAX_BODIES && step->bodies[i]; i++) {
        const fr_plan *body = step->bodies[i];
        size_t count = body->graph->inputs.count;
        if (body->stays && from_end <= count && body->stays[count - from_end]) return true;
    }
    return !step->part->control;
}

static fr_status find_what_stays(fr_arena *arena, fr_plan *plan) {
    for (const fr_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (!has_device_memory(step)) continue;
        if (!plan->stays) FR_NEED(plan->stays = fr_arena_alloc(arena, (size_t)plan->register_count, sizeof(bool)));
        for (size_t i = 0; i < step->part->inputs.count; i++) {
            if (step->inputs[i] != FR_NO_REGISTER && reads_on_device(step, i)) plan->stays[step->inputs[i]] = true;
        }
    }
    return NULL;
}

static fr_status make_step(planner *work, fr_step *step) {
    const fr_part *part = step->part;
    FR_TRY(assign_registers(work, &part->inputs, &step->inputs));
    FR_TRY(assign_registers(work, &part->outputs, &step->outputs));
    for (int i = 0; i < FR_MAX_BODIES && part->bodies[i]; i++) {
        FR_TRY(make_plan(work->program, work->cache, part->bodies[i], &step->bodies[i]));
    }
    if (part->control) return NULL;
    FR_TRY(fr_cache_add_segment(work->cache, &part->segment, &step->slot));
    FR_NEED(FR_PUSH(&work->program->arena, work->program->segments, step));
    return NULL;
}

static fr_status fill_plan(planner *work) {
    fr_plan *plan = work->plan;
    const fr_partition *partition = plan->partition;
    fr_arena *arena = &work->program->arena;
    for (size_t i = 0; i < plan->graph->inputs.count; i++) {
        work->registers[plan->graph->inputs.items[i]->id] = ++plan->register_count;
    }
    FR_TRY(load_constants(work, &plan->graph->outputs));
    for (size_t i = 0; i < partition->parts.count; i++) FR_TRY(load_constants(work, &partition->parts.items[i].inputs));
    plan->first_computed = plan->register_count;

    FR_NEED(plan->steps = fr_arena_alloc(arena, partition->parts.count, sizeof *plan->steps));
    plan->step_count = partition->parts.count;
    for (size_t i = 0; i < plan->step_count; i++) {
        plan->steps[i].part = &partition->parts.items[i];
        FR_TRY(make_step(work, &plan->steps[i]));
    }
    FR_TRY(assign_registers(work, &plan->graph->outputs, &plan->outputs));
    FR_TRY(find_what_stays(arena, plan));
    return find_last_uses(arena, plan);
}

static fr_status make_plan(fr_program *program, fr_cache *cache, const fr_partition *partition, fr_plan **plan) {
    FR_NEED(*plan = fr_arena_alloc(&program->arena, 1, sizeof **plan));
    **plan = (fr_plan){.partition = partition, .graph = partition->graph};
    planner work = {program, cache, *plan, fr_alloc(partition->graph->edges.count, sizeof(int))};
    FR_NEED(work.registers);
    fr_status status = fill_plan(&work);
    fr_free(work.registers);
    return status;
}

fr_status fr_program_create(fr_graph *graph, fr_device_set *devices, const ferrule_device *first, fr_cache *cache,
                            const char *prefix, fr_program **program) {
    *program = NULL;
    fr_partition *partition;
    fr_status status = fr_partition_create(graph, devices, first, prefix, &partition);
    fr_program *made = status ? NULL : fr_alloc(1, sizeof *made);
    if (!made) {
        fr_partition_free(partition);
        fr_graph_free(graph);
        return status ? status : fr_out_of_memory();
    }
    made->graph = graph;
    made->partition = partition;
    *program = made;
    return make_plan(made, cache, partition, &made->plan);
}

static void release_constants(const fr_plan *plan) {
    if (!plan) return;
    for (size_t i = 0; i < plan->constants.count; i++) ferrule_value_release(plan->constants.items[i]);
    for (size_t i = 0; i < plan->step_count; i++) {
        for (int body = 0; body < FR_MAX_BODIES; body++) release_constants(plan->steps[i].bodies[body]);
    }
}

void fr_program_free(fr_program *program) {
    if (!program) return;
    release_constants(program->plan);
    fr_free(program->cache_ports);
    fr_partition_free(program->partition);
    fr_graph_free(program->graph);
    fr_arena_free(&program->arena);
    fr_free(program);
}
