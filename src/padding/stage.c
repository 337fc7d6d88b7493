// Packing tokens as a stage of the pipeline, and what `ferrule explain` is told of it.
#include <math.h>

#include "base/numbers.h"
#include "ops/nn/inner_attention.h"
#include "padding/bounds.h"
#include "padding/padding.h"
#include "passes/passes.h"

// A report must be quick, so it judges a matrix by its first few elements.
static fr_status estimate(const void *context, const fr_edge *constant, int64_t columns, bool is_transposed,
                          fr_weight_summary *summary) {
    (void)context, (void)is_transposed;
    int64_t count = fr_shape_count(&constant->shape), sample = fr_min(count, FR_SMALL_ELEMENTS);
    if (!columns) return fr_summarise_elements(constant->weight, count, summary);
    while (fr_node_is(fr_folded_from(constant), OP_Transpose) || fr_node_is(fr_folded_from(constant), OP_Cast))
        constant = fr_folded_from(constant)->inputs[0];
    *summary = (fr_weight_summary){0};
    if (fr_weight_reads_in_parts(constant->weight)) FR_TRY(fr_summarise_elements(constant->weight, sample, summary));
    summary->norm *= sqrt((double)count / (double)sample);
    summary->column_norm = summary->norm / sqrt((double)columns);
    return NULL;
}

// What the check of each run is likely to find, for inputs of up to 1. A weight that cannot be read gives no fault.
static fr_status foresee_fault(const fr_graph *graph, fr_arena *arena, fr_bounds_fault *fault) {
    fr_measured *measured = fr_arena_alloc(arena, graph->nodes.count, sizeof *measured);
    void *scratch = fr_arena_alloc(arena, 1, fr_bounds_scratch_bytes(graph));
    FR_NEED(measured && scratch);
    for (size_t i = 0; i < graph->nodes.count; i++) measured[i].largest = 1;
    fr_status status = fr_bounds_check(graph, measured, &(fr_summariser){estimate}, scratch, fault);
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status);
    return NULL;
}

static fr_status note_outcome(const fr_graph *graph, const fr_planning *planning, const fr_padding_outcome *outcome) {
    fr_bounds_fault fault = {0};
    if (outcome->regions) FR_TRY(foresee_fault(graph, &planning->findings->arena, &fault));
    if (fault.node) return fr_note_finding(planning, FR_STOPPED, fault.node, 0, "%s", fault.cause);
    if (outcome->regions) {
        FR_TRY(fr_note_finding(planning, FR_SKIPPED, NULL, 0, "%.0f%% of the arithmetic is done only for live tokens",
                               floor(100 * outcome->packed_flops / fmax(outcome->flops, 1))));
    }
    if (outcome->node) {
        bool feeds_others = outcome->zero_would_help && !planning->gives_final_outputs;
        const char *reason = feeds_others ? "passes all tokens to another part of the model" : outcome->reason;
        fr_node obstacle = {.name = outcome->node, .op_type = outcome->op_type};
        FR_TRY(fr_note_finding(planning, FR_STOPPED, &obstacle, 0, "%s", reason));
    }
    if (!outcome->zero_would_help || !planning->gives_final_outputs) return NULL;
    return fr_note_finding(planning, FR_ADVICE, NULL, 0,
                           "padding=zero would skip it, if outputs at masked positions may be zeros");
}

// Attention whose cache rules out packing anything, or NULL. A run that updates a cache could not be repeated with
// every token live, and beside a prelude the shapes of masks are not exact.
static const fr_node *find_cache(const fr_graph *graph, bool has_prelude) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (fr_node_is(node, OP_INNER_Attention) && (has_prelude || fr_attention_parameters_of(node).evicts))
            return node;
    }
    return NULL;
}

fr_status fr_skip_padding(fr_graph *graph, const fr_planning *planning) {
    bool zero_outputs = planning->gives_final_outputs && planning->settings->padding == FR_PADDING_ZERO;
    const fr_node *cache = find_cache(graph, planning->has_prelude);
    if (cache) return fr_note_finding(planning, FR_STOPPED, cache, 0, "reads a cache");
    if (planning->has_prelude) return NULL;
    if (!planning->findings) return fr_pack_tokens(graph, zero_outputs, NULL);
    fr_padding_outcome outcome;
    FR_TRY(fr_pack_tokens(graph, zero_outputs, &outcome));
    return note_outcome(graph, planning, &outcome);
}
