// One execution of an engine: its inputs, outputs, scratch memory and trace.
#include <string.h>

#include "backend/engine.h"
#include "base/admission.h"
#include "base/clock.h"

// Scratch of this size or more is whole pages, so that freeing it gives it back to the system.
#define PAGED_SCRATCH_BYTES (256 << 10)

ferrule_value *ferrule_run_input(const ferrule_run *run, size_t index) {
    return index < run->input_count ? run->inputs[index] : NULL;
}

void ferrule_run_set_output(ferrule_run *run, size_t index, ferrule_value *value) {
    if (index >= run->output_count) {
        ferrule_value_release(value);
        return;
    }
    if (run->outputs[index]) ferrule_value_release(run->outputs[index]);
    run->outputs[index] = value;
}

fr_status fr_run_output_in(fr_space *space, ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                           size_t rank) {
    if (index >= run->output_count) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "there is no output %zu among %zu", index, run->output_count);
    }
    fr_shape shape;
    FR_TRY(fr_shape_make(dims, rank, &shape));
    ferrule_value *value = run->destinations ? run->destinations[index] : NULL;
    if (value) FR_TRY(fr_value_place(value, dtype, &shape));
    if (value && dtype != FERRULE_STRING && value->tensor.dtype == dtype && fr_value_is_in(value, space) &&
        fr_shape_equal(&value->tensor.shape, &shape)) {
        ferrule_value_retain(value);
    } else {
        FR_TRY(fr_value_create_in(space, dtype, &shape, &value));
    }
    ferrule_run_set_output(run, index, value);
    return NULL;
}

ferrule_status *ferrule_run_output(ferrule_run *run, size_t index, ferrule_dtype dtype, const int64_t *dims,
                                   size_t rank, void **data) {
    FR_TRY(fr_run_output_in(NULL, run, index, dtype, dims, rank));
    *data = run->outputs[index]->tensor.data;
    return NULL;
}

void fr_scratch_free(fr_scratch *scratch) {
    if (scratch->bytes >= PAGED_SCRATCH_BYTES) {
        fr_pages_free(scratch->data, scratch->bytes);
    } else {
        fr_free(scratch->data);
    }
    *scratch = (fr_scratch){0};
}

ferrule_status *ferrule_run_scratch(ferrule_run *run, size_t bytes, void **data) {
    fr_scratch *scratch = run->scratch;
    fr_budget_refund(&run->scratch_charge);
    if (!fr_budget_charge(bytes, &run->scratch_charge))
        return fr_context(fr_out_of_memory(), "%zu bytes of scratch", bytes);
    if (!scratch->data || bytes > scratch->bytes) {
        // A decoder asks for a little more at each step, and fresh pages are slow to come by.
        size_t room = bytes - scratch->bytes < scratch->bytes / 4 ? scratch->bytes + scratch->bytes / 4 : bytes;
        fr_scratch_free(scratch);
        FR_NEED(scratch->data = room >= PAGED_SCRATCH_BYTES ? fr_pages_alloc(room) : fr_alloc_aligned(room));
        scratch->bytes = room;
    }
    scratch->asked = bytes;
    *data = scratch->data;
    return NULL;
}

ferrule_status *ferrule_run_check(const ferrule_run *run) {
    FR_TRY(fr_stop_check(run->stop));
    return fr_turn_check();
}

bool ferrule_run_begin_step(ferrule_run *run) {
    if (run->trace) run->trace->step_start_ns = fr_now_ns();
    return run->trace;
}

ferrule_status *ferrule_run_end_step(ferrule_run *run, const char *name, const char *kind, double flops, double bytes) {
    return run->trace ? fr_trace_add(run->trace, name, kind, run->trace->step_start_ns, flops, bytes) : NULL;
}

static const char *copy_name(fr_trace *trace, const char *name) {
    return name ? fr_arena_string(&trace->arena, name, strlen(name)) : NULL;
}

fr_status fr_trace_add(fr_trace *trace, const char *name, const char *kind, int64_t start_ns, double flops,
                       double bytes) {
    int64_t duration_ns = fr_now_ns() - start_ns;
    fr_trace_step step = {.segment = copy_name(trace, trace->segment),
                          .backend = trace->backend,
                          .name = copy_name(trace, name),
                          .kind = copy_name(trace, kind),
                          .start_ns = start_ns,
                          .duration_ns = duration_ns,
                          .flops = flops,
                          .bytes = bytes};
    FR_NEED((step.segment || !trace->segment) && step.name && step.kind && FR_PUSH(&trace->arena, trace->steps, step));
    return NULL;
}

fr_status fr_trace_attribute(fr_trace *trace, const char *layer, fr_precision precision) {
    fr_trace_step *step = &trace->steps.items[trace->steps.count - 1];
    step->precision = precision;
    if (layer) FR_NEED(step->layer = copy_name(trace, layer));
    return NULL;
}
