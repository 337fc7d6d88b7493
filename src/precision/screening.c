#include "precision/screening.h"

#include "graph/pointer_buffer.h"

// What running the samples once may cost, in float32 operations; see fr_harness. A search runs them at least twice.
#define SAMPLES_WORK 5e12
// This many are measured however large the model is.
#define FEWEST_MEASURED 64

static const ferrule_device *device_of_layers(const fr_program *program, bool takes_choices) {
    for (size_t i = 0; i < program->segments.count; i++) {
        const fr_segment *segment = &program->segments.items[i]->part->segment;
        if (fr_device_takes_choices(segment->candidates[0]) != takes_choices) continue;
        for (size_t index = 0; index < segment->graph->nodes.count; index++)
            if (segment->graph->nodes.items[index]->choice.layer) return segment->candidates[0];
    }
    return NULL;
}

bool fr_takes_choices(const fr_program *program) {
    return device_of_layers(program, true);
}

static fr_status screen_model(const fr_harness *harness) {
    const fr_program *program = harness->float32->edition->program;
    const ferrule_device *other = fr_takes_choices(program) ? NULL : device_of_layers(program, false);
    if (other) {
        return fr_error(FERRULE_UNSUPPORTED, "the layers run on %s, and only cpu has a precision for each layer",
                        other->name);
    }
    const fr_node *random = fr_harness_random_node(harness);
    if (!random) return NULL;
    return fr_error(FERRULE_UNSUPPORTED, "the outputs cannot be compared, because node '%s' (%s) draws random numbers",
                    random->name, random->op_type);
}

fr_status fr_reshaped_error(const char *output) {
    return fr_error(FERRULE_UNSUPPORTED,
                    "output '%s' cannot be compared, because its shape changes with the layers' rounding; the option "
                    "outputs can leave it out",
                    output);
}

// How many samples give each fr_output_kind for one output.
typedef struct census {
    size_t of[FR_OUTPUT_HAS_NAN + 1];
} census;

// A sample is usable if it has something to compare, and no NaN. Outputs that no layer can change have no say.
static fr_status screen_sample(fr_harness *harness, const fr_groups *groups, fr_sample_inputs *sample,
                               ferrule_value **outputs, census *counts, bool *is_usable) {
    FR_TRY(fr_harness_expected(harness, sample, outputs));
    fr_output_kind worst = FR_OUTPUT_NO_FLOATS;
    for (size_t i = 0; i < harness->output_count; i++) {
        if (groups->count && !groups->follows_layers[i]) continue;
        fr_output_kind kind = fr_output_kind_of(outputs[i]);
        counts[i].of[kind]++;
        if (kind > worst) worst = kind;
    }
    *is_usable = worst == FR_OUTPUT_COMPARABLE;
    fr_values_clear(outputs, harness->output_count);
    return NULL;
}

static fr_status judge_outputs(const fr_harness *harness, const census *counts, size_t samples) {
    bool has_floats = false;
    for (size_t i = 0; i < harness->output_count; i++) {
        size_t nan = counts[i].of[FR_OUTPUT_HAS_NAN], blank = counts[i].of[FR_OUTPUT_NO_SCALE];
        has_floats |= nan || blank || counts[i].of[FR_OUTPUT_COMPARABLE];
        if (counts[i].of[FR_OUTPUT_COMPARABLE] >= FR_FEWEST_SAMPLES || (!nan && !blank)) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "output '%s' cannot be compared, because in float32 it %s for %zu of the %zu samples; at least "
                        "%d are needed for which it has a relative error",
                        harness->session->model->outputs.items[i].name,
                        nan >= blank ? "has a NaN" : "is all zeros or infinities", nan >= blank ? nan : blank, samples,
                        FR_FEWEST_SAMPLES);
    }
    if (has_floats) return NULL;
    return fr_error(FERRULE_UNSUPPORTED,
                    "the outputs cannot be compared, because the layers lead to no float output that has elements");
}

// A plug-in's operator may vary from run to run without saying so.
static fr_status check_repeatable(fr_harness *harness, fr_sample_inputs *sample, double max_error) {
    fr_difference *differences = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *differences);
    FR_NEED(differences);
    FR_TRY(fr_harness_compare(harness, harness->float32, sample, differences));
    for (size_t i = 0; i < harness->output_count; i++) {
        if (differences[i].error <= max_error) continue;
        return fr_error(FERRULE_UNSUPPORTED,
                        "output '%s' cannot be compared, because two runs in float32 differ by %.2g",
                        harness->session->model->outputs.items[i].name, differences[i].error);
    }
    return NULL;
}

fr_status fr_screen(fr_harness *harness, const fr_groups *groups, const fr_samples *samples, double max_error,
                    fr_sample_list *usable, size_t *skipped) {
    FR_TRY(screen_model(harness));
    size_t count = samples->kept.count;
    if (count < FR_FEWEST_SAMPLES) {
        return fr_error(
            FERRULE_INVALID_ARGUMENT,
            "too few samples: got %zu%s, and at least %d different ones are needed, since some are held back "
            "to check the choices",
            count, count == samples->given ? "" : " apart from repeats", FR_FEWEST_SAMPLES);
    }
    census *counts = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *counts);
    ferrule_value **outputs = fr_arena_alloc(&harness->arena, harness->output_count, sizeof *outputs);
    FR_NEED(counts && outputs);
    *usable = (fr_sample_list){0};
    FR_TRY(fr_harness_estimate_work(harness, &samples->kept));
    size_t most = fr_harness_affordable_runs(harness, SAMPLES_WORK, FEWEST_MEASURED, count), i = 0;
    for (; i < count && usable->count < most; i++) {
        bool is_usable = false;
        FR_TRY(screen_sample(harness, groups, samples->kept.items[i], outputs, counts, &is_usable));
        if (is_usable) FR_NEED(FR_PUSH(&harness->arena, *usable, samples->kept.items[i]));
        fr_harness_advance(harness, usable->count, most);
    }
    *skipped = count - i;
    FR_TRY(judge_outputs(harness, counts, i));
    if (usable->count >= FR_FEWEST_SAMPLES) return check_repeatable(harness, usable->items[0], max_error);
    return fr_error(FERRULE_INVALID_ARGUMENT,
                    "too few samples: %zu of the %zu have outputs that can be compared, with no NaN and not all zeros, "
                    "and at least %d are needed",
                    usable->count, count, FR_FEWEST_SAMPLES);
}
