#include "pipeline/pipeline.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/float_mode.h"
#include "base/suggest.h"
#include "padding/padding.h"
#include "passes/steps.h"
#include "pipeline/invariants.h"
#include "rewrites/rewrites.h"

// An If whose condition becomes constant only after this many rounds of inlining is left to the runtime.
#define MAX_INLINING_ROUNDS 32

// ---- The list ----

typedef enum stage_id {
    LOAD,
    INFER_TYPES,
    EXPAND,
    REMOVE_IDENTITIES,
    FOLD_CONSTANTS,
    INLINE_BRANCHES,
    SIMPLIFY_BODIES,
    MERGE_EQUAL_NODES,
    LIMIT_SUPPRESSION,
    ESTIMATE_SHAPES,
    EXPAND_REFUSED,
    PARTITION,
    EXPAND_FOR_DEVICE,
    REWRITE,
    PREPARE,
    SPECIALISE,
    NARROW_BROADCASTS,
    SKIP_UNREAD_ROWS,
    PACK_TOKENS,
    HOIST_CONSTANTS,
    STAGE_COUNT,
} stage_id;

typedef fr_status pass_fn(fr_graph *graph);
typedef fr_status stage_fn(fr_graph *graph, const fr_pipeline *pipeline);
typedef fr_status optional_fn(fr_graph *graph, const fr_planning *planning);
static pass_fn inline_branches, simplify_bodies, estimate_shapes;
static stage_fn expand, expand_refused, expand_for_device, rewrite, prepare;

// A stage has a `pass`, or a `run` if it needs more than the graph. The first stage of a phase has neither, because it
// is what makes the phase's graph. An `optional` one runs only for a backend that lists it among its rewrites.
typedef struct stage {
    const char *name;
    unsigned promises; // fr_invariant flags
    pass_fn *pass;
    stage_fn *run;
    optional_fn *optional;
} stage;

#define STAYS_EXACT (FR_TYPED | FR_EXACT_SHAPES | FR_SAME_PORTS)

static const stage stages[STAGE_COUNT] = {
    // FR_PHASE_MODEL
    [LOAD] = {"load"},
    [INFER_TYPES] = {"infer_types", FR_TYPED, fr_infer_types},
    [EXPAND] = {"expand", FR_TYPED | FR_EXPANDED, .run = expand},
    [REMOVE_IDENTITIES] = {"remove_identities", FR_TYPED | FR_NO_IDENTITIES, fr_remove_identities},
    [FOLD_CONSTANTS] = {"fold_constants", FR_TYPED | FR_NO_IDENTITIES, fr_fold_constants},
    [INLINE_BRANCHES] = {"inline_branches", FR_TYPED | FR_NO_IDENTITIES, inline_branches},
    [SIMPLIFY_BODIES] = {"simplify_bodies", FR_TYPED | FR_NO_IDENTITIES, simplify_bodies},
    [MERGE_EQUAL_NODES] = {"merge_equal_nodes", FR_TYPED | FR_NO_IDENTITIES, fr_merge_equal_nodes},
    [LIMIT_SUPPRESSION] = {"limit_suppression", FR_TYPED | FR_NO_IDENTITIES, fr_limit_suppression},
    [ESTIMATE_SHAPES] = {"estimate_shapes", FR_TYPED | FR_NO_IDENTITIES, estimate_shapes},
    [EXPAND_REFUSED] = {"expand_refused", FR_TYPED | FR_NO_IDENTITIES, .run = expand_refused},

    // FR_PHASE_SEGMENT
    [PARTITION] = {"partition", FR_TYPED | FR_DISTINCT_OUTPUTS},
    [EXPAND_FOR_DEVICE] = {"expand_for_device", FR_TYPED | FR_EXPANDED, .run = expand_for_device},
    [REWRITE] = {"rewrite", FR_TYPED | FR_EXPANDED | FR_SAME_PORTS, .run = rewrite},
    [PREPARE] = {"prepare", FR_TYPED | FR_EXPANDED | FR_SAME_PORTS, .run = prepare},

    // FR_PHASE_SIGNATURE
    [SPECIALISE] = {"specialise", FR_TYPED | FR_EXACT_SHAPES},
    [NARROW_BROADCASTS] = {"narrow_broadcasts", STAYS_EXACT, .optional = fr_narrow_broadcasts},
    [SKIP_UNREAD_ROWS] = {"skip_unread_rows", STAYS_EXACT, .optional = fr_skip_unread_rows},
    [PACK_TOKENS] = {"pack_tokens", STAYS_EXACT, .optional = fr_skip_padding},
    [HOIST_CONSTANTS] = {"hoist_constants", STAYS_EXACT, .optional = fr_hoist_constants},
};

// ---- Running it ----

static const fr_pipeline defaults;
static bool verifying;

static void read_environment(void) {
    const char *value = secure_getenv("FERRULE_VERIFY_PASSES");
    verifying = value && !strcmp(value, "1");
}

// The variable is read once, because a background compile must not read the environment while its host changes it.
static bool is_verifying(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_environment);
    return verifying;
}

static fr_status verify(const fr_graph *graph, const char *name, unsigned promises, const fr_pipeline *pipeline,
                        fr_key ports) {
    if (!is_verifying()) return NULL;
    return fr_context(fr_check_invariants(graph, promises, pipeline, ports), "after stage '%s'", name);
}

static fr_key ports_to_verify(const fr_graph *graph) {
    return is_verifying() ? fr_ports_key(graph) : (fr_key){0};
}

static bool is_last(const fr_pipeline *pipeline, const char *name) {
    return pipeline->last && !strcmp(pipeline->last, name);
}

static bool is_rewrite(const char *name) {
    return name && fr_rewrite_find((fr_string){name, strlen(name)});
}

static bool is_wanted(const stage *which, const fr_pipeline *pipeline) {
    return !which->optional || (pipeline->backend && fr_has_word(pipeline->backend->rewrites, which->name));
}

static fr_status run_stage(const stage *which, fr_graph *graph, const fr_pipeline *pipeline) {
    if (pipeline->planning.findings) pipeline->planning.findings->stage = which->name;
    if (which->optional) return which->optional(graph, &pipeline->planning);
    if (which->pass) return which->pass(graph);
    return which->run ? which->run(graph, pipeline) : NULL;
}

static fr_status run_phase(fr_graph *graph, const fr_pipeline *pipeline, stage_id first, stage_id last) {
    if (is_rewrite(pipeline->last) && last > REWRITE) last = REWRITE;
    fr_float_mode callers = fr_float_mode_enter();
    fr_status status = NULL;
    for (const stage *each = &stages[first]; !status && each <= &stages[last]; each++) {
        if (is_wanted(each, pipeline)) {
            fr_key ports = ports_to_verify(graph);
            status = run_stage(each, graph, pipeline);
            if (!status) status = verify(graph, each->name, each->promises, pipeline, ports);
        }
        if (is_last(pipeline, each->name)) break;
    }
    fr_float_mode_set(callers);
    return status;
}

// Runs earlier stages again, as part of a later one.
static fr_status repeat(fr_graph *graph, stage_id first, stage_id last) {
    for (stage_id id = first; id <= last; id++) FR_TRY(run_stage(&stages[id], graph, &defaults));
    return NULL;
}

fr_status fr_run_model_stages(fr_graph *graph, const fr_pipeline *pipeline) {
    return run_phase(graph, pipeline ? pipeline : &defaults, LOAD, PARTITION - 1);
}

fr_status fr_run_segment_stages(fr_graph *segment, const fr_pipeline *pipeline) {
    return run_phase(segment, pipeline, PARTITION, SPECIALISE - 1);
}

fr_status fr_run_signature_stages(const fr_graph *segment, const fr_pipeline *pipeline, const fr_tensor *inputs,
                                  const fr_cache_input *caches, fr_prelude *prelude, fr_graph **specialised) {
    *prelude = (fr_prelude){0};
    FR_TRY(caches ? fr_split_prelude(segment, caches, inputs, prelude, specialised)
                  : fr_specialise(segment, inputs, specialised));
    fr_pipeline own = pipeline ? *pipeline : defaults;
    own.planning.has_prelude = caches;
    fr_status status = run_phase(*specialised, &own, SPECIALISE, STAGE_COUNT - 1);
    if (!status && caches) status = fr_guard_attention(prelude, *specialised);
    if (status) {
        fr_graph_free(*specialised);
        fr_graph_free(prelude->graph);
        *specialised = prelude->graph = NULL;
    }
    return status;
}

// ---- Stages that are made of several passes ----

static fr_status expand(fr_graph *graph, const fr_pipeline *pipeline) {
    return fr_expand_composites(graph, pipeline->keep, pipeline->context, &(bool){false});
}

// The nodes of an inlined branch may fold, which may make another condition constant.
static fr_status inline_branches(fr_graph *graph) {
    FR_TRY(fr_decide_branches(graph));
    bool inlined = true;
    for (int round = 0; inlined && round < MAX_INLINING_ROUNDS; round++) {
        inlined = false;
        FR_TRY(fr_inline_branches(graph, &inlined));
        if (inlined) FR_TRY(repeat(graph, REMOVE_IDENTITIES, FOLD_CONSTANTS));
    }
    return NULL;
}

// Captures are pruned first, so that a body can fold the constants that it captures, and again once it has.
static fr_status simplify_bodies(fr_graph *graph) {
    FR_TRY(fr_prune_captures(graph));
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            fr_graph *body = fr_body_at(node, i);
            if (body) FR_TRY(fr_node_context(repeat(body, REMOVE_IDENTITIES, MERGE_EQUAL_NODES), node));
        }
    }
    return fr_prune_captures(graph);
}

static fr_status estimate_shapes(fr_graph *graph) {
    return fr_estimate_shapes(graph, NULL);
}

// Expands what is no longer kept, and takes the new nodes through the stages that follow EXPAND, up to `last`.
static fr_status expand_again(fr_graph *graph, const fr_pipeline *pipeline, stage_id last) {
    bool expanded = false;
    FR_TRY(fr_expand_composites(graph, pipeline->keep, pipeline->context, &expanded));
    return expanded ? repeat(graph, EXPAND + 1, last) : NULL;
}

// A converter that accepted a composite operator before any shape was known may refuse it now that it has hints.
static fr_status expand_refused(fr_graph *graph, const fr_pipeline *pipeline) {
    return expand_again(graph, pipeline, ESTIMATE_SHAPES);
}

// The segment may have composite operators that were kept for another device, if this one stands in for that device or
// takes over after it failed.
static fr_status expand_for_device(fr_graph *segment, const fr_pipeline *pipeline) {
    return fr_graph_has_composites(segment) ? expand_again(segment, pipeline, MERGE_EQUAL_NODES) : NULL;
}

static fr_keeping keep_inner(const fr_node *node, void *context) {
    (void)context;
    return node->op->flags & FR_OP_INNER ? FR_KEEP_IF_STATIC : FR_EXPAND;
}

fr_status fr_expand_all(fr_graph *graph) {
    return expand_again(graph, &(fr_pipeline){.keep = keep_inner}, MERGE_EQUAL_NODES);
}

static fr_status rewrite(fr_graph *segment, const fr_pipeline *pipeline) {
    fr_key ports = ports_to_verify(segment);
    for (const fr_rewrite *each = fr_rewrites; each->name; each++) {
        if (fr_has_word(pipeline->backend->rewrites, each->name) &&
            !(each->assumes_shapes && pipeline->assumes_nothing)) {
            FR_TRY(fr_rewrite_apply(each, segment, &pipeline->rewriting));
            FR_TRY(verify(segment, each->name, stages[REWRITE].promises, pipeline, ports));
        }
        if (is_last(pipeline, each->name)) break;
    }
    return NULL;
}

static fr_status prepare(fr_graph *segment, const fr_pipeline *pipeline) {
    return pipeline->backend->prepare ? pipeline->backend->prepare(pipeline->device, segment) : NULL;
}

// ---- Names ----

fr_status fr_phase_of(const char *name, fr_phase *phase) {
    for (stage_id id = 0; id < STAGE_COUNT; id++) {
        *phase = id < PARTITION ? FR_PHASE_MODEL : id < SPECIALISE ? FR_PHASE_SEGMENT : FR_PHASE_SIGNATURE;
        if (!strcmp(name, stages[id].name) || (id == REWRITE && is_rewrite(name))) return NULL;
    }
    fr_text text = {0};
    fr_text_add(&text, "unknown stage '%s'; the stages, in order, are", name);
    for (stage_id id = 0; id < STAGE_COUNT; id++) {
        if (id == REWRITE) fr_text_add_rewrites(&text);
        fr_text_add(&text, " %s", stages[id].name);
    }
    return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
}

static bool is_optional_stage(fr_string name) {
    for (stage_id id = SPECIALISE; id < STAGE_COUNT; id++) {
        if (stages[id].optional && fr_word_is(name, stages[id].name)) return true;
    }
    return false;
}

fr_status fr_rewrites_check(const char *list) {
    for (fr_string name; list && fr_next_word(&list, &name);) {
        if (fr_rewrite_find(name) || is_optional_stage(name)) continue;
        fr_text text = {0};
        fr_text_add(&text, "unknown rewrite '%.*s'; the rewrites are", (int)name.length, name.bytes);
        fr_text_add_rewrites(&text);
        for (stage_id id = SPECIALISE; id < STAGE_COUNT; id++) {
            if (stages[id].optional) fr_text_add(&text, " %s", stages[id].name);
        }
        return fr_text_error(FERRULE_INVALID_ARGUMENT, &text);
    }
    return NULL;
}
