// The partitioner's steps in order, for a graph and its bodies, and the errors that concern a whole model.
#include "partition/partition.h"

#include <string.h>

#include "backend/custom_ops.h"
#include "base/suggest.h"
#include "partition/feature_maps.h"
#include "partition/growing_state.h"
#include "partition/layout.h"
#include "partition/support.h"
#include "pipeline/pipeline.h"

#define MOST_NODES_NAMED 8

static fr_status partition_graph(fr_partitioner *shared, const fr_graph *graph, int pin, size_t trip_inputs,
                                 fr_partition **partition);

static fr_status partition_bodies(fr_layout *layout, const fr_node *node, const fr_graph *trimmed_body,
                                  fr_partition *bodies[FR_MAX_BODIES]) {
    static const char *const branches[] = {"then_branch", "else_branch"};
    bool is_branch = fr_node_is(node, OP_If);
    for (int i = 0; i < (is_branch ? 2 : 1); i++) {
        const char *name = is_branch ? branches[i] : "body";
        const fr_graph *body = trimmed_body ? trimmed_body : fr_body_named(node, name);
        if (!body) return fr_node_context(fr_error(FERRULE_INVALID_MODEL, "it has no '%s'", name), node);
        size_t trip_inputs = is_branch ? 0 : body->inputs.count - (size_t)node->capture_count;
        FR_TRY(partition_graph(layout->shared, body, fr_layout_of(layout, node)->pin, trip_inputs, &bodies[i]));
    }
    return NULL;
}

// The model cannot run, but one message should name everything that is in the way.
static fr_status find_unsupported_in_bodies(fr_layout *layout) {
    for (size_t index = 0; index < layout->graph->nodes.count; index++) {
        if (layout->nodes[index].home != FR_HOME_RUNTIME) continue;
        fr_partition *bodies[FR_MAX_BODIES] = {0};
        fr_status status = partition_bodies(layout, layout->graph->nodes.items[index], NULL, bodies);
        for (int i = 0; i < FR_MAX_BODIES; i++) fr_partition_free(bodies[i]);
        FR_TRY(status);
    }
    return NULL;
}

// Nodes that the user may have named stay as they are.
static bool names_nodes(const fr_partitioner *shared) {
    return shared->set->placements.count || shared->settings->exclude_ops.count;
}

static fr_status lay_out(fr_layout *layout, int pin, size_t trip_inputs, fr_partition *partition) {
    fr_partitioner *shared = layout->shared;
    FR_TRY(fr_layout_survey(layout, pin));
    if (trip_inputs) FR_TRY(fr_layout_find_moving_slices(layout, trip_inputs));
    FR_TRY(fr_layout_assign(layout));
    if (shared->unsupported.count) return find_unsupported_in_bodies(layout);
    FR_TRY(fr_layout_group(layout));
    for (int device = 0; device < shared->preferred_count; device++) {
        bool changed;
        FR_TRY(fr_layout_give_back(layout, device, &changed));
        if (changed) FR_TRY(fr_layout_assign(layout));
        if (shared->unsupported.count) return NULL;
        if (changed) FR_TRY(fr_layout_group(layout));
    }
    FR_TRY(fr_layout_make_parts(layout, partition));
    FR_TRY(fr_layout_explain(layout, partition));
    for (size_t i = 0; i < partition->parts.count; i++) {
        fr_part *part = &partition->parts.items[i];
        if (part->control) {
            const fr_graph *body = fr_node_is(part->control, OP_Loop) ? fr_body_named(part->control, "body") : NULL;
            if (body && !names_nodes(shared)) FR_TRY(fr_trim_growing_state(&partition->arena, part, body));
            FR_TRY(partition_bodies(layout, part->control, part->trimmed_body, part->bodies));
            continue;
        }
        part->segment.name =
            fr_arena_format(&partition->arena, "%ssegment_%zu", shared->prefix, shared->segment_count++);
        FR_NEED(part->segment.graph->name = part->segment.name);
    }
    return NULL;
}

// The graph's first `trip_inputs` change on each trip of a loop. The caller frees the partition, even on failure.
static fr_status partition_graph(fr_partitioner *shared, const fr_graph *graph, int pin, size_t trip_inputs,
                                 fr_partition **partition) {
    FR_NEED(*partition = fr_alloc(1, sizeof **partition));
    (*partition)->graph = graph;
    (*partition)->preferred = shared->devices[0];
    fr_layout layout = {.shared = shared, .graph = graph};
    fr_status status = lay_out(&layout, pin, trip_inputs, *partition);
    fr_arena_free(&layout.arena);
    return status;
}

// ---- Errors ----

static void describe_missing_op(fr_text *text, const fr_partitioner *shared, const fr_node_list *nodes) {
    const fr_node *first = nodes->items[0];
    fr_text_break_line(text);
    fr_text_add(text, "  %s (domain %s, version %d) in node%s ", first->op_type,
                *first->domain ? first->domain : "ai.onnx", first->opset, nodes->count > 1 ? "s" : "");
    for (size_t i = 0; i < nodes->count && i < MOST_NODES_NAMED; i++) {
        fr_text_add(text, "%s'%s'", i ? ", " : "", nodes->items[nodes->count - 1 - i]->name);
    }
    if (nodes->count > MOST_NODES_NAMED) fr_text_add(text, " and %zu more", nodes->count - MOST_NODES_NAMED);
    const fr_node *named = nodes->items[nodes->count - 1];
    if (named->unsupported) fr_text_add(text, "; %s", named->unsupported);
    // Only backends that take any shape can take an operator for which Ferrule has no rules.
    bool is_custom = named->op && (named->op->flags & FR_OP_CUSTOM);
    for (int i = 0; i < shared->device_count; i++) {
        const ferrule_device *device = shared->devices[i];
        char reason[FR_REASON_SIZE];
        bool might_take = is_custom || fr_device_has(device, FERRULE_BACKEND_ANY_SHAPE);
        if (!might_take || fr_device_supports(device, named, false, reason)) continue;
        bool is_repeat = named->unsupported && !strncmp(named->unsupported, reason, strlen(reason));
        if (!is_repeat) fr_text_add(text, "; %s: %s", device->name, reason);
    }
}

static fr_status group_by_operator(fr_partitioner *shared, fr_map *by_operator, fr_text *text) {
    FR_LIST(fr_node_list *) operators = {0};
    for (size_t i = 0; i < shared->unsupported.count; i++) {
        fr_node *node = shared->unsupported.items[i];
        fr_key key = fr_key_string(fr_name_key(node->domain), node->op_type);
        fr_node_list *nodes = fr_map_get(by_operator, key);
        if (!nodes) {
            FR_NEED(nodes = fr_arena_alloc(&shared->arena, 1, sizeof *nodes));
            FR_NEED(fr_map_put(by_operator, key, nodes) && FR_PUSH(&shared->arena, operators, nodes));
        }
        FR_NEED(FR_PUSH(&shared->arena, *nodes, node));
    }
    fr_text_add(text, "no backend can run %zu of the model's operators:", operators.count);
    // Nodes were assigned from the last to the first.
    for (size_t i = operators.count; i-- > 0;) describe_missing_op(text, shared, operators.items[i]);
    return NULL;
}

static fr_status unsupported_error(fr_partitioner *shared) {
    fr_map by_operator = {0};
    fr_text text = {0};
    fr_status status = group_by_operator(shared, &by_operator, &text);
    fr_map_free(&by_operator);
    FR_TRY(status);
    if (shared->set->fallback_failure) {
        fr_text_break_line(&text);
        fr_text_add(&text, "%s", shared->set->fallback_failure);
    }
    return fr_text_error(FERRULE_UNSUPPORTED, &text);
}

static fr_status shortfall_error(const fr_partitioner *shared) {
    size_t count = shared->shortfall.count;
    fr_text text = {0};
    fr_text_add(&text, "require_full is set, but %s does not take %zu node%s:", shared->devices[0]->name, count,
                count > 1 ? "s" : "");
    for (size_t i = 0; i < count && i < MOST_NODES_NAMED; i++) {
        const fr_refusal *refusal = &shared->shortfall.items[i];
        fr_text_break_line(&text);
        fr_text_add(&text, "  '%s' (%s): %s", refusal->node->name, refusal->node->op_type, refusal->reason);
    }
    if (count > MOST_NODES_NAMED) {
        fr_text_break_line(&text);
        fr_text_add(&text, "  and %zu more", count - MOST_NODES_NAMED);
    }
    return fr_text_error(FERRULE_UNSUPPORTED, &text);
}

static fr_status check_globs(const fr_partitioner *shared, const fr_graph *graph) {
    for (size_t i = 0; i < shared->set->placements.count; i++) {
        if (shared->glob_matched[i]) continue;
        fr_suggestion suggestion = {.wanted = shared->set->placements.items[i].glob};
        for (size_t n = 0; n < graph->nodes.count; n++) fr_suggest(&suggestion, graph->nodes.items[n]->name);
        fr_text text = {0};
        fr_text_add(&text,
                    "option placement: '%s' matches no node that runs, or only those that an earlier glob matches",
                    suggestion.wanted);
        fr_text_add_suggestion(&text, &suggestion);
        return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
    }
    return NULL;
}

static bool uses_operator(const fr_graph *graph, const char *name) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (fr_node_has_op_name(graph->nodes.items[i], name)) return true;
    }
    for (size_t i = 0; i < graph->bodies.count; i++) {
        if (uses_operator(graph->bodies.items[i], name)) return true;
    }
    return false;
}

static fr_status check_excluded_op(const fr_graph *graph, const char *name) {
    if (uses_operator(graph, name)) return NULL;
    fr_suggestion suggestion = {.wanted = name};
    for (fr_opcode op = OP_UNKNOWN + 1; op < OP_COUNT; op++) {
        if (fr_node_has_op_name(&(fr_node){.domain = fr_opcode_domain(op), .op_type = fr_opcode_name(op)}, name))
            return NULL;
        fr_suggest(&suggestion, fr_opcode_name(op));
    }
    fr_text text = {0};
    fr_text_add(&text, "option exclude_ops: unknown operator '%s'", name);
    fr_text_add_suggestion(&text, &suggestion);
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

// ---- Models ----

// Lists the preferred devices, and takes the graph through the model's stages for them.
static fr_status run_stages(fr_partitioner *shared, fr_graph *graph, const ferrule_device *first, const char *last) {
    const fr_device_set *set = shared->set;
    int index;
    if (first) FR_TRY(fr_partitioner_add_device(shared, first, &index));
    for (size_t i = 0; i < set->order.count; i++)
        FR_TRY(fr_partitioner_add_device(shared, set->order.items[i], &index));
    shared->preferred_count = shared->device_count;
    FR_TRY(fr_custom_ops_attach(graph, set));
    fr_status status = fr_run_model_stages(graph, &(fr_pipeline){fr_partitioner_keeps, shared, .last = last});
    if (!status) return shared->keep_failure;
    ferrule_status_free(shared->keep_failure);
    return status;
}

static void release(fr_partitioner *shared) {
    fr_map_free(&shared->excluded_composites);
    fr_arena_free(&shared->arena);
}

fr_status fr_partition_preview(fr_graph *graph, fr_device_set *devices, const char *last_stage) {
    fr_partitioner shared = {.set = devices, .settings = devices->settings};
    fr_status status = run_stages(&shared, graph, NULL, last_stage);
    release(&shared);
    return status;
}

static fr_status mark_final_segments(fr_partitioner *shared, fr_partition *partition) {
    bool *is_read = fr_arena_alloc(&shared->arena, partition->graph->edges.count, sizeof *is_read);
    FR_NEED(is_read);
    for (size_t index = partition->parts.count; index-- > 0;) {
        fr_part *part = &partition->parts.items[index];
        bool is_final = !part->control;
        for (size_t i = 0; is_final && i < part->outputs.count; i++) is_final = !is_read[part->outputs.items[i]->id];
        part->segment.gives_final_outputs = is_final;
        for (size_t i = 0; i < part->inputs.count; i++)
            if (part->inputs.items[i]) is_read[part->inputs.items[i]->id] = true;
    }
    return NULL;
}

static fr_status partition_model(fr_partitioner *shared, fr_graph *graph, const ferrule_device *first,
                                 fr_partition **partition) {
    const fr_device_set *set = shared->set;
    for (size_t i = 0; i < set->settings->exclude_ops.count; i++) {
        FR_TRY(check_excluded_op(graph, set->settings->exclude_ops.items[i]));
    }
    FR_NEED(shared->glob_matched = fr_arena_alloc(&shared->arena, set->placements.count, sizeof(bool)));
    FR_TRY(run_stages(shared, graph, first, NULL));
    if (!names_nodes(shared)) FR_TRY(fr_carry_feature_maps(graph, shared->devices[0]));
    FR_TRY(partition_graph(shared, graph, FR_HOME_NONE, 0, partition));
    if (shared->unsupported.count) return unsupported_error(shared);
    if (shared->shortfall.count) return shortfall_error(shared);
    FR_TRY(mark_final_segments(shared, *partition));
    return check_globs(shared, graph);
}

fr_status fr_partition_create(fr_graph *graph, fr_device_set *devices, const ferrule_device *first, const char *prefix,
                              fr_partition **partition) {
    fr_partitioner shared = {.set = devices, .settings = devices->settings, .prefix = prefix};
    *partition = NULL;
    fr_status status = partition_model(&shared, graph, first, partition);
    release(&shared);
    if (status) {
        fr_partition_free(*partition);
        *partition = NULL;
    }
    return status;
}

void fr_partition_free(fr_partition *partition) {
    if (!partition) return;
    for (size_t i = 0; i < partition->parts.count; i++) {
        fr_part *part = &partition->parts.items[i];
        fr_graph_free(part->segment.graph);
        for (int body = 0; body < FR_MAX_BODIES; body++) fr_partition_free(part->bodies[body]);
        fr_graph_free(part->trimmed_body);
    }
    fr_arena_free(&partition->arena);
    fr_free(partition);
}
