// Gathering a host's nodes into groups, with the algorithm that makes a session's segments (partition/group.c), and
// finding the values that cross each group's boundary.
#include <limits.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "host/host.h"
#include "partition/layout.h"

// ---- Ports ----

// A reader inside the selection counts too if it is repeated outside, since it needs the value there as well.
static bool is_read_outside(const fr_edge *edge, size_t stamp) {
    for (int use = 0; use < edge->use_count; use++) {
        const fr_host_node *reader = fr_host_node_of(edge->uses[use]);
        if (reader->stamp != stamp || reader->is_repeated_outside) return true;
    }
    return fr_host_value_of(edge)->is_output;
}

fr_status fr_host_find_ports(ferrule_host_graph *graph, fr_host_selection *selection, fr_arena *arena) {
    size_t stamp = ++graph->stamp;
    for (size_t index = selection->nodes.count; index-- > 0;) {
        fr_host_node *host = fr_host_node_of(selection->nodes.items[index]);
        host->stamp = stamp;
        host->is_repeated_outside = false;
        for (int i = 0; selection->is_group && host->is_repeatable && i < host->node.output_count; i++)
            host->is_repeated_outside |= is_read_outside(host->node.outputs[i], stamp);
    }
    for (size_t index = 0; index < selection->nodes.count; index++) {
        const fr_node *node = selection->nodes.items[index];
        for (int i = 0; i < node->input_count; i++) {
            fr_host_value *input = fr_host_value_of(node->inputs[i]);
            const fr_host_node *writer = fr_host_node_of(input->edge.producer);
            if (!fr_host_carries_data(&input->edge) || input->stamp == stamp || (writer && writer->stamp == stamp))
                continue;
            input->stamp = stamp;
            FR_NEED(input->is_weight ? FR_PUSH(arena, selection->weights, &input->edge)
                                     : FR_PUSH(arena, selection->inputs, input->edge.name));
        }
        for (int i = 0; !fr_host_node_of(node)->is_repeated_outside && i < node->output_count; i++) {
            const fr_edge *output = node->outputs[i];
            if (fr_host_carries_data(output) && is_read_outside(output, stamp))
                FR_NEED(FR_PUSH(arena, selection->outputs, output->name));
        }
    }
    return NULL;
}

// ---- Groups ----

static uint8_t home_of(const fr_node *node) {
    if (fr_host_repeats(node)) return FR_HOME_FLOATING;
    return fr_host_node_of(node)->found.reason ? FR_HOME_HOST : FR_HOME_FERRULE;
}

static bool follows_from_weights(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input->producer ? !fr_host_node_of(input->producer)->found.is_constant
                            : !fr_host_value_of(input)->is_weight)
            return false;
    }
    return home_of(node) == FR_HOME_FERRULE;
}

// The last of Ferrule's groups that is early enough for all the node's readers, or INT_MAX if it has none. The host's
// groups and Ferrule's alternate, so the one before a group of the host's is Ferrule's.
static int latest_group(const fr_layout *layout, const fr_node *node) {
    int latest = INT_MAX;
    for (int i = 0; i < node->output_count; i++) {
        for (int use = 0; use < node->outputs[i]->use_count; use++) {
            const fr_node_layout *reader = fr_layout_of(layout, node->outputs[i]->uses[use]);
            latest = (int)fr_min(latest, reader->group - (reader->home == FR_HOME_HOST));
        }
    }
    return latest;
}

// A node that derives a weight, such as a DequantizeLinear, moves as late as it can. It then joins its first reader, to
// which the weight is a constant. A repeatable node is in no one group, and only passes its readers' limit on.
static void delay_constants(fr_layout *layout) {
    const fr_node_list *nodes = &layout->graph->nodes;
    for (size_t i = 0; i < nodes->count; i++)
        fr_host_node_of(nodes->items[i])->found.is_constant = follows_from_weights(nodes->items[i]);
    for (size_t i = nodes->count; i-- > 0;) {
        const fr_node *node = nodes->items[i];
        int latest = latest_group(layout, node);
        if (fr_host_repeats(node) || (fr_host_node_of(node)->found.is_constant && latest != INT_MAX))
            layout->nodes[i].group = latest;
    }
}

// Adds the repeatable nodes that the group needs, puts its nodes in order, and fills in what the host sees.
static fr_status complete_group(ferrule_host_graph *graph, fr_host_group *group, bool is_supported) {
    fr_arena *arena = &graph->group_arena;
    fr_node_list *nodes = &group->nodes;
    size_t stamp = ++graph->stamp;
    for (size_t index = 0; is_supported && index < nodes->count; index++) {
        for (int i = 0; i < nodes->items[index]->input_count; i++) {
            const fr_edge *input = nodes->items[index]->inputs[i];
            fr_node *writer = fr_host_carries_data(input) ? input->producer : NULL;
            if (!fr_host_repeats(writer) || fr_host_node_of(writer)->stamp == stamp) continue;
            fr_host_node_of(writer)->stamp = stamp;
            FR_NEED(FR_PUSH(arena, *nodes, writer));
        }
    }
    qsort(nodes->items, nodes->count, sizeof(fr_node *), fr_compare_node_ids);
    size_t *numbers = fr_arena_alloc(arena, nodes->count, sizeof *numbers);
    FR_NEED(numbers);
    for (size_t i = 0; i < nodes->count; i++) numbers[i] = fr_host_node_of(nodes->items[i])->number;
    fr_host_selection ports = {*nodes, .is_group = true};
    if (is_supported) FR_TRY(fr_host_find_ports(graph, &ports, arena));
    group->public = (ferrule_host_group){.is_supported = is_supported,
                                         .nodes = numbers,
                                         .node_count = nodes->count,
                                         .inputs = ports.inputs.items,
                                         .input_count = ports.inputs.count,
                                         .outputs = ports.outputs.items,
                                         .output_count = ports.outputs.count};
    return NULL;
}

static fr_status fill_groups(ferrule_host_graph *graph, fr_layout *layout) {
    const fr_node_list *nodes = &graph->skeleton->nodes;
    FR_NEED(layout->nodes = fr_arena_alloc(&layout->arena, nodes->count, sizeof *layout->nodes));
    for (size_t i = 0; i < nodes->count; i++) layout->nodes[i].home = home_of(nodes->items[i]);
    FR_TRY(fr_layout_group(layout));
    delay_constants(layout);
    fr_host_group *groups = fr_arena_alloc(&graph->group_arena, layout->groups.count, sizeof *groups);
    FR_NEED(groups);
    for (size_t i = 0; i < nodes->count; i++) {
        if (fr_host_repeats(nodes->items[i])) continue;
        FR_NEED(FR_PUSH(&graph->group_arena, groups[layout->nodes[i].group].nodes, nodes->items[i]));
    }
    for (size_t i = 0; i < layout->groups.count; i++)
        FR_TRY(complete_group(graph, &groups[i], layout->groups.items[i].home == FR_HOME_FERRULE));
    graph->groups.items = groups;
    graph->groups.count = layout->groups.count;
    return NULL;
}

fr_status fr_host_make_groups(ferrule_host_graph *graph) {
    fr_layout layout = {.graph = graph->skeleton, .is_hosts = true};
    graph->groups.count = 0;
    fr_arena_reset(&graph->group_arena);
    fr_status status = fill_groups(graph, &layout);
    fr_arena_free(&layout.arena);
    return status;
}

const ferrule_host_group *ferrule_host_group_at(const ferrule_host_graph *graph, size_t index) {
    return graph && index < graph->groups.count ? &graph->groups.items[index].public : NULL;
}
