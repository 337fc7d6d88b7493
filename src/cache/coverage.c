// Which signatures an engine serves. A coverage has the same key in every process, so one table, budget, disk tier and
// bundle hold engines of every kind.
//
// For an input whose hint is [?, 64], with a profile from [2, 64] to [16, 64]:
//
//     input       exact engines    range engines         any-shape engines
//     [8, 64]     [8, 64]          [2..16, 64]           [2..16, 64]
//     [99, 64]    [99, 64]         [?, 64]               anything
//     [99, 32]    [99, 32]         [?, ?]                anything
//
// An exact engine of a segment with a cache of keys and values serves every length of it; see passes/prelude.h.
//
// An engine for some of the segment's outputs is compiled from a graph that has only those, and has a key of its own.
//
// Inputs could break their hints in many combinations. So a range engine that has to be made also gives up every size
// that earlier inputs broke: each is wider than the last, and the newest can serve in place of them all.
#include <string.h>

#include "cache/internal.h"

// How deeply sequences, maps and optionals may nest, counting the tensor inside them.
#define MAX_TYPE_DEPTH 4

// What a range engine may rely on about one input.
struct fr_promise {
    fr_type type[MAX_TYPE_DEPTH]; // outermost first, and not yet linked; used only where the graph has no type
    fr_shape shape;               // the rank and each size are exact or FR_UNKNOWN
};

fr_key fr_query_signature(fr_query *query) {
    if (!query->has_signature) query->signature = fr_signature_key(&query->inputs);
    query->has_signature = true;
    return query->signature;
}

const fr_profile *fr_profile_for(const fr_target *target, fr_query *query) {
    bool exact = target->kind == FR_EXACT_ENGINES;
    if (!exact && target->has_quick_plans) return NULL; // an interpreter gains nothing from a range
    const fr_profile *profile = query->profile_to_build;
    if (!profile) profile = fr_profiles_find(&target->slot->shapes.profiles, &query->inputs);
    if (!profile || !exact || target->has_quick_plans || target->replans) return profile;
    // Each signature would need a slow compile of its own, so the profile covers only its `opt`.
    return fr_key_equal(fr_signature_key(&profile->opt->inputs), fr_query_signature(query)) ? profile : NULL;
}

// ---- Ranges ----

static const fr_edge *input_edge(const fr_target *target, size_t input) {
    return target->slot->segment->graph->inputs.items[input];
}

static bool is_tensor(const fr_target *target, const fr_inputs *inputs, size_t input) {
    return input_edge(target, input)->type.kind == FERRULE_TENSOR && fr_inputs_at(inputs, input)->dtype;
}

bool fr_coverage_needs_values(const fr_target *target, const fr_inputs *inputs) {
    for (size_t i = 0; target->kind == FR_RANGE_ENGINES && i < inputs->count; i++) {
        if (!fr_type_is_known(&input_edge(target, i)->type) && !is_tensor(target, inputs, i)) return true;
    }
    return false;
}

// Returns the number of levels that it wrote.
static int read_type(const fr_inputs *inputs, size_t input, fr_type type[MAX_TYPE_DEPTH]) {
    type[0] = (fr_type){FERRULE_TENSOR, fr_inputs_at(inputs, input)->dtype};
    if (!inputs->values) return 1;
    const ferrule_value *value = inputs->values[input];
    int depth = 0;
    for (; value && value->kind != FERRULE_TENSOR && depth + 1 < MAX_TYPE_DEPTH; depth++) {
        bool is_map = value->kind == FERRULE_MAP; // whose items are its keys, then its values
        type[depth] = (fr_type){value->kind, is_map ? value->items[0]->tensor.dtype : FERRULE_UNDEFINED};
        value = ferrule_value_item(value, is_map ? 1 : 0);
    }
    // An empty container does not say what it would hold.
    type[depth] = (fr_type){FERRULE_TENSOR, value ? value->tensor.dtype : FERRULE_FLOAT32};
    return depth + 1;
}

// What a profile's two ends have in common, or without a profile, the input and its hint.
static fr_shape promised_shape(const fr_target *target, const fr_query *query, size_t input,
                               const fr_profile *profile) {
    const fr_inputs *inputs = &query->inputs;
    const fr_shape *hint = query->widened == target ? &target->wide_hints[input] : &input_edge(target, input)->shape;
    const fr_shape *other = profile ? &profile->min->tensors[input].shape : hint;
    fr_shape shape = profile ? profile->max->tensors[input].shape : fr_inputs_at(inputs, input)->shape;
    bool same_rank = other->rank == shape.rank;
    if (!is_tensor(target, inputs, input) ||
        (!same_rank && !fr_device_has(target->device, FERRULE_BACKEND_FIXED_RANKS))) {
        return (fr_shape){.rank = FR_UNKNOWN};
    }
    for (int axis = 0; axis < shape.rank; axis++) {
        if (!same_rank || other->dims[axis] != shape.dims[axis]) shape.dims[axis] = FR_UNKNOWN;
    }
    return shape;
}

fr_status fr_coverage_widen(fr_target *target, fr_query *query) {
    size_t count = query->inputs.count;
    if (!target->wide_hints) {
        FR_NEED(target->wide_hints = fr_alloc(count, sizeof *target->wide_hints));
        for (size_t i = 0; i < count; i++) target->wide_hints[i] = input_edge(target, i)->shape;
    }
    query->widened = target;
    for (size_t i = 0; i < count; i++) {
        fr_shape shape = promised_shape(target, query, i, NULL);
        // With fixed ranks, an input of another rank gets an engine of its own, which replaces no other.
        if (shape.rank == FR_UNKNOWN || shape.rank == target->wide_hints[i].rank) target->wide_hints[i] = shape;
    }
    return NULL;
}

// Adds to `key` whatever the promises say that the keys of the graph and the profile do not.
static fr_key add_promises(fr_key key, const fr_target *target, const fr_query *query, const fr_profile *profile) {
    for (size_t i = 0; i < query->inputs.count; i++) {
        fr_type type[MAX_TYPE_DEPTH];
        int depth = fr_type_is_known(&input_edge(target, i)->type) ? 0 : read_type(&query->inputs, i, type);
        for (int level = 0; level < depth; level++) key = fr_key_int(key, type[level].kind << 8 | type[level].dtype);
        if (profile) continue;
        fr_shape shape = promised_shape(target, query, i, NULL);
        key = fr_key_int(key, shape.rank);
        if (shape.rank > 0) key = fr_key_bytes(key, shape.dims, shape.rank * sizeof *shape.dims);
    }
    return key;
}

static fr_status apply_promises(const fr_promise *promises, fr_graph *graph) {
    for (size_t i = 0; i < graph->inputs.count; i++) {
        fr_edge *edge = graph->inputs.items[i];
        edge->shape = promises[i].shape;
        if (fr_type_is_known(&edge->type)) continue;
        fr_type *type = fr_arena_alloc(&graph->arena, MAX_TYPE_DEPTH, sizeof *type);
        FR_NEED(type);
        for (int level = 0; level < MAX_TYPE_DEPTH; level++) {
            type[level] = promises[i].type[level];
            if (type[level].kind == FERRULE_TENSOR) break;
            type[level].item = &type[level + 1];
        }
        edge->type = *type;
    }
    return NULL;
}

// ---- Every kind ----

static bool covers_any_length(const fr_target *target, const fr_query *query) {
    return target->any_length && !query->is_declined;
}

fr_key fr_whole_coverage_key(const fr_target *target, fr_query *query) {
    if (covers_any_length(target, query)) return fr_signature_key_at_any_length(&query->inputs, target->caches);
    if (target->kind == FR_EXACT_ENGINES) return fr_query_signature(query);
    const fr_profile *profile = fr_profile_for(target, query);
    fr_key key = profile ? profile->key : (fr_key){0};
    return target->kind == FR_RANGE_ENGINES ? add_promises(key, target, query, profile) : key;
}

fr_key fr_coverage_key(const fr_target *target, fr_query *query) {
    fr_key whole = fr_whole_coverage_key(target, query);
    return fr_query_prunes(target, query) ? fr_key_join(whole, query->wanted_key) : whole;
}

size_t fr_count_wanted(const fr_slot *slot, const bool *wanted) {
    size_t count = slot->segment->graph->outputs.count;
    for (size_t i = count; wanted && i-- > 0;) count -= !wanted[i];
    return count;
}

void fr_text_add_wanted(fr_text *text, const fr_slot *slot, size_t count) {
    size_t all = slot->segment->graph->outputs.count;
    if (count < all) fr_text_add(text, ", with %zu of %zu outputs", count, all);
}

// NULL if there is no memory.
static bool *copy_flags(const bool *flags, size_t count) {
    bool *copy = fr_alloc(count, sizeof *copy);
    return copy ? memcpy(copy, flags, count * sizeof *copy) : NULL;
}

fr_status fr_coverage_create(const fr_target *target, fr_query *query, fr_coverage *coverage) {
    const fr_inputs *inputs = &query->inputs;
    const fr_profile *profile = fr_profile_for(target, query);
    bool bounded = profile && target->kind != FR_EXACT_ENGINES;
    *coverage =
        (fr_coverage){.profile = profile ? profile->key : (fr_key){0}, .any_length = covers_any_length(target, query)};
    FR_NEED(coverage->signature = fr_signature_create(bounded ? &profile->opt->inputs : inputs));
    if (fr_query_prunes(target, query))
        FR_NEED(coverage->wanted = copy_flags(query->wanted, target->slot->segment->graph->outputs.count));
    if (bounded) FR_NEED(coverage->bounds = fr_alloc(inputs->count, sizeof *coverage->bounds));
    for (size_t i = 0; bounded && i < inputs->count; i++) {
        coverage->bounds[i] =
            (fr_range){profile->min->tensors[i].shape, profile->opt->tensors[i].shape, profile->max->tensors[i].shape};
    }
    if (target->kind != FR_RANGE_ENGINES) return NULL;
    FR_NEED(coverage->promises = fr_alloc(inputs->count, sizeof *coverage->promises));
    for (size_t i = 0; i < inputs->count; i++) {
        read_type(inputs, i, coverage->promises[i].type);
        coverage->promises[i].shape = promised_shape(target, query, i, profile);
    }
    return NULL;
}

void fr_coverage_free(fr_coverage *coverage) {
    fr_free(coverage->signature);
    fr_free(coverage->bounds);
    fr_free(coverage->promises);
    fr_free(coverage->wanted);
}

// Tells a copy of the prepared graph what the coverage knows. The caller frees `gives`, even on failure.
static fr_status narrow(const fr_coverage *coverage, fr_graph *graph, bool **gives) {
    if (coverage->promises) FR_TRY(apply_promises(coverage->promises, graph));
    if (!coverage->wanted) return NULL;
    FR_NEED(*gives = copy_flags(coverage->wanted, graph->outputs.count));
    return fr_graph_keep_outputs(graph, coverage->wanted);
}

fr_status fr_coverage_compile(const fr_coverage *coverage, ferrule_job *job, fr_engine *engine) {
    job->ranges = coverage->bounds;
    job->any_length = coverage->any_length;
    job->wanted = coverage->wanted;
    if (!coverage->promises && !coverage->wanted) return fr_engine_compile(job, coverage->signature->tensors, engine);
    fr_graph *graph;
    FR_TRY(fr_graph_clone(job->graph, &graph));
    job->graph = graph;
    bool *gives = NULL;
    fr_status status = narrow(coverage, graph, &gives);
    if (!status) status = fr_engine_compile(job, coverage->signature->tensors, engine);
    // An exact engine has made a copy of its own, which shares only what the prepared graph owns.
    if (status || engine->specialised) {
        fr_graph_free(graph);
    } else {
        engine->specialised = graph;
        engine->bytes += graph->arena.bytes;
    }
    if (status) fr_free(gives);
    if (!status) engine->gives = gives;
    return status;
}
