// Gathers nodes into large groups of one home each, with no cycle among the groups, in linear time.
//
// The nodes are scheduled in turns. A turn takes every node of one home that is or becomes ready, so a group
// depends only on earlier ones. A second pass, from the end, joins each group to the next of its home if nothing
// in between needs it.
//
// It makes both a session's segments and the groups of a host's graph (host/groups.c).
#include <limits.h>

#include "partition/layout.h"
#include "partition/subgraph.h"

typedef struct queue {
    const fr_node *head, *tail;
    size_t least_id; // of those added since it was last empty
} queue;

typedef struct scheduler {
    fr_layout *layout;
    int *waiting_for;     // by node id, the inputs that are not yet made
    const fr_node **next; // by node id, in its queue
    const fr_node **schedule;
    size_t scheduled;
    queue ready[FR_HOME_NONE];
    queue next_turn;
} scheduler;

static void push(scheduler *work, queue *to, const fr_node *node) {
    work->next[node->id] = NULL;
    if (!to->head || node->id < to->least_id) to->least_id = node->id;
    *(to->head ? &work->next[to->tail->id] : &to->head) = node;
    to->tail = node;
}

static const fr_node *pop(scheduler *work, queue *from) {
    const fr_node *node = from->head;
    if (node) from->head = work->next[node->id];
    return node;
}

// Whether the input must be made before the reader's segment begins, because its elements decide shapes that
// the segment or its stand-in is compiled for, and depend on data. A sizing segment reads only its inputs.
static bool ends_segment(const fr_layout *layout, const fr_node *reader, int input) {
    int home = fr_layout_of(layout, reader)->home;
    if (reader->inputs[input] && fr_layout_is_sizing(layout, reader)) return true;
    if (layout->is_hosts || home >= FR_MAX_DEVICES || !fr_decides_shape(reader, input)) return false;
    if (layout->derived[reader->inputs[input]->id]) return false;
    return !fr_device_has(layout->shared->devices[home], FERRULE_BACKEND_ANY_SHAPE) ||
           fr_partitioner_has_stand_in(layout->shared, home);
}

static bool must_wait(const fr_layout *layout, const fr_node *node, int group) {
    for (int i = 0; i < node->input_count; i++) {
        if (!ends_segment(layout, node, i)) continue;
        const fr_node *producer = node->inputs[i]->producer;
        if (producer && fr_layout_of(layout, producer)->group == group) return true;
    }
    return false;
}

static void schedule_node(scheduler *work, const fr_node *node) {
    fr_layout_of(work->layout, node)->group = (int)work->layout->groups.count;
    work->schedule[work->scheduled++] = node;
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        for (int use = 0; output && use < output->use_count; use++) {
            const fr_node *reader = output->uses[use];
            if (--work->waiting_for[reader->id] > 0) continue;
            push(work, &work->ready[fr_layout_of(work->layout, reader)->home], reader);
        }
    }
}

static void schedule_floating(scheduler *work) {
    for (const fr_node *node; (node = pop(work, &work->ready[FR_HOME_FLOATING]));) schedule_node(work, node);
}

static fr_status take_turn(scheduler *work, int home) {
    fr_layout *layout = work->layout;
    fr_group group = {home, fr_layout_is_sizing(layout, work->ready[home].head), .begin = work->scheduled};
    for (const fr_node *node; (node = pop(work, &work->ready[home]));) {
        if (fr_layout_is_sizing(layout, node) != group.is_sizing ||
            must_wait(layout, node, (int)layout->groups.count)) {
            push(work, &work->next_turn, node);
            continue;
        }
        schedule_node(work, node);
        schedule_floating(work);
        if (home == FR_HOME_RUNTIME) break;
    }
    if (work->next_turn.head) work->ready[home] = work->next_turn;
    work->next_turn = (queue){0};
    group.end = work->scheduled;
    FR_NEED(FR_PUSH(&layout->arena, layout->groups, group));
    return NULL;
}

// The home whose ready nodes start earliest in the graph. A host goes first, which gives Ferrule the fewest groups.
static int next_home(const scheduler *work) {
    if (work->layout->is_hosts && work->ready[FR_HOME_HOST].head) return FR_HOME_HOST;
    int best = work->ready[FR_HOME_RUNTIME].head ? FR_HOME_RUNTIME : FR_HOME_NONE;
    for (int home = 0; home < FR_MAX_DEVICES; home++) {
        const queue *ready = &work->ready[home];
        if (ready->head && (best == FR_HOME_NONE || ready->least_id < work->ready[best].least_id)) best = home;
    }
    return best;
}

static fr_status schedule_all(scheduler *work) {
    const fr_node_list *nodes = &work->layout->graph->nodes;
    for (size_t index = 0; index < nodes->count; index++) {
        const fr_node *node = nodes->items[index];
        for (int i = 0; i < node->input_count; i++)
            work->waiting_for[index] += node->inputs[i] && node->inputs[i]->producer;
        if (!work->waiting_for[index]) push(work, &work->ready[work->layout->nodes[index].home], node);
    }
    schedule_floating(work);
    for (int home; (home = next_home(work)) != FR_HOME_NONE;) FR_TRY(take_turn(work, home));
    return NULL;
}

static bool cannot_share_segment(const fr_layout *layout, const fr_edge *edge, const fr_node *reader) {
    for (int i = 0; i < reader->input_count && i < 32; i++) {
        if (reader->inputs[i] == edge && ends_segment(layout, reader, i)) return true;
    }
    return false;
}

// The last group that the node could be in, for its readers' sake. Readers in `own` would move with it.
static int latest_group(const fr_layout *layout, const fr_node *node, int own) {
    int latest = INT_MAX;
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        for (int use = 0; output && use < output->use_count; use++) {
            const fr_node *reader = output->uses[use];
            int group = fr_layout_of(layout, reader)->group;
            if (group == own && !fr_layout_floats(layout, reader)) continue;
            group -= cannot_share_segment(layout, output, reader);
            if (group < latest) latest = group;
        }
    }
    return latest;
}

// Returns the last group that the turn's nodes could be in, and notes the same for each floating node in it.
static int look_ahead(const scheduler *work, const fr_group *turn, int own) {
    int latest = INT_MAX;
    for (size_t at = turn->end; at-- > turn->begin;) {
        const fr_node *node = work->schedule[at];
        int group = latest_group(work->layout, node, own);
        if (fr_layout_floats(work->layout, node)) {
            fr_layout_of(work->layout, node)->group = group;
        } else if (group < latest) {
            latest = group;
        }
    }
    return latest;
}

// Leaves the groups that were joined to others in the list, with no home.
static void join_forwards(const scheduler *work) {
    fr_layout *layout = work->layout;
    int next_alike[FR_HOME_RUNTIME + 1][2] = {0}; // by home, and by whether it is a sizing segment
    for (int index = (int)layout->groups.count - 1; index >= 0; index--) {
        fr_group *turn = &layout->groups.items[index];
        int later = next_alike[turn->home][turn->is_sizing];
        if (later && turn->home != FR_HOME_RUNTIME && later <= look_ahead(work, turn, index)) {
            for (size_t at = turn->begin; at < turn->end; at++) fr_layout_of(layout, work->schedule[at])->group = later;
            turn->home = FR_HOME_NONE;
        } else {
            next_alike[turn->home][turn->is_sizing] = index;
        }
        look_ahead(work, turn, -1);
    }
}

static void renumber(fr_layout *layout, int *numbers) {
    size_t kept = 0;
    for (size_t index = 0; index < layout->groups.count; index++) {
        numbers[index] = (int)kept;
        if (layout->groups.items[index].home != FR_HOME_NONE)
            layout->groups.items[kept++] = layout->groups.items[index];
    }
    layout->groups.count = kept;
    for (size_t index = 0; index < layout->graph->nodes.count; index++) {
        fr_node_layout *state = &layout->nodes[index];
        state->group = state->home == FR_HOME_FLOATING ? -1 : numbers[state->group];
    }
}

fr_status fr_layout_group(fr_layout *layout) {
    size_t count = layout->graph->nodes.count;
    scheduler work = {.layout = layout,
                      .waiting_for = fr_arena_alloc(&layout->arena, count, sizeof(int)),
                      .next = fr_arena_alloc(&layout->arena, count, sizeof(fr_node *)),
                      .schedule = fr_arena_alloc(&layout->arena, count, sizeof(fr_node *))};
    int *numbers = fr_arena_alloc(&layout->arena, count, sizeof *numbers);
    FR_NEED(work.waiting_for && work.next && work.schedule && numbers);
    layout->groups.count = 0;
    FR_TRY(schedule_all(&work));
    join_forwards(&work);
    renumber(layout, numbers);
    return NULL;
}
