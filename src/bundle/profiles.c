#include "bundle/profiles.h"

#include <string.h>

#include "batch/split.h"
#include "graph/json_numbers.h"

#define PROFILES_VERSION 1

static const char *const shape_names[FR_BOUND_COUNT] = {"min", "opt", "max"};
static const char *const value_names[FR_BOUND_COUNT] = {"min_values", "opt_values", "max_values"};

static const fr_segment *segment_at(const fr_edition *edition, size_t index) {
    return &edition->program->segments.items[index]->part->segment;
}

// ---- Writing ----

static void add_range(fr_json *json, const char *name, const fr_profile *profile, size_t input) {
    const fr_tensor *bounds[] = {&profile->min->tensors[input], &profile->opt->tensors[input],
                                 &profile->max->tensors[input]};
    if (bounds[FR_OPT]->dtype == FERRULE_UNDEFINED) {
        fr_json_null(json, name);
        return;
    }
    fr_json_begin_object(json, name);
    fr_json_string(json, "dtype", ferrule_dtype_name(bounds[FR_OPT]->dtype));
    for (int bound = 0; bound < FR_BOUND_COUNT; bound++) fr_json_shape(json, shape_names[bound], &bounds[bound]->shape);
    for (int bound = 0; bound < FR_BOUND_COUNT && bounds[bound]->data; bound++) {
        fr_json_elements(json, value_names[bound], bounds[bound]);
    }
    fr_json_end(json);
}

static void add_profiles(fr_json *json, const char *name, fr_cache *cache, fr_slot *slot, const fr_graph *graph) {
    fr_profile_list profiles = {0};
    fr_status no_memory = fr_cache_copy_profiles(cache, slot, &profiles);
    json->failed |= no_memory != NULL;
    ferrule_status_free(no_memory);
    fr_json_begin_array(json, name);
    for (size_t i = 0; i < profiles.count; i++) {
        fr_json_begin_object(json, NULL);
        for (size_t input = 0; input < graph->inputs.count; input++) {
            add_range(json, graph->inputs.items[input]->name, &profiles.items[i], input);
        }
        fr_json_end(json);
    }
    fr_json_end(json);
    fr_profiles_free(&profiles);
}

void fr_edition_write_profiles(fr_edition *edition, fr_json *json, const char *name) {
    fr_json_begin_object(json, name);
    fr_json_number(json, "version", PROFILES_VERSION);
    add_profiles(json, "inputs", edition->cache, NULL, edition->program->graph);
    fr_json_begin_array(json, "segments");
    for (size_t i = 0; i < edition->program->segments.count; i++) {
        const fr_segment *segment = segment_at(edition, i);
        fr_json_begin_object(json, NULL);
        fr_json_string(json, "name", segment->name);
        add_profiles(json, "profiles", edition->cache, edition->program->segments.items[i]->slot, segment->graph);
        fr_json_end(json);
    }
    fr_json_end(json);
    fr_json_end(json);
}

// ---- Reading ----

typedef struct reading {
    fr_edition *edition;
    fr_arena arena;
    fr_profile_list inputs;
    fr_profile_list *segments; // by segment, for one ordinary program after another
    bool derived;              // the first program's lists follow from the inputs', as the others' always do
    bool recorded;             // a session wrote them, as only those have segments
} reading;

// The next program for ordinary runs, or NULL. Those for the devices of `batch_split` follow the first, and come before
// any that takes fed defaults.
static const fr_program *next_ordinary(const fr_program *program) {
    const fr_program *next = program->next;
    return next && !next->fed ? next : NULL;
}

static fr_status read_values(reading *work, const cJSON *list, fr_tensor *tensor) {
    if (!fr_dtype_can_be_keyed(tensor->dtype) || cJSON_GetArraySize(list) != fr_shape_count(&tensor->shape)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "\"%s\" must list the %lld numbers of the shape %s", list->string,
                        (long long)fr_shape_count(&tensor->shape), fr_shape_text(&tensor->shape).chars);
    }
    FR_NEED(tensor->data = fr_arena_alloc(&work->arena, 1, fr_tensor_bytes(tensor)));
    if (fr_json_read_elements(list, tensor)) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "\"%s\" must be a flat list of %s", list->string,
                    ferrule_dtype_name(tensor->dtype));
}

// `opt` may be left out, and is then `max`.
static const cJSON *bound_member(const cJSON *range, const char *const *names, int bound) {
    const cJSON *item = fr_json_member(range, names[bound]);
    return item || bound != FR_OPT ? item : fr_json_member(range, names[FR_MAX]);
}

static fr_status check_order(const fr_shape *min, const fr_shape *opt, const fr_shape *max) {
    bool ordered = min->rank == opt->rank && opt->rank == max->rank;
    for (int axis = 0; ordered && axis < opt->rank; axis++) {
        ordered = min->dims[axis] <= opt->dims[axis] && opt->dims[axis] <= max->dims[axis];
    }
    if (ordered) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "min %s, opt %s and max %s must have one rank, and be in that order",
                    fr_shape_text(min).chars, fr_shape_text(opt).chars, fr_shape_text(max).chars);
}

static fr_status read_range(reading *work, const cJSON *range, const fr_edge *edge, fr_bounds *bounds, size_t input) {
    if (edge->type.kind != FERRULE_TENSOR || cJSON_IsNull(range)) return NULL;
    ferrule_dtype dtype = edge->type.dtype, stated = dtype;
    if (fr_json_member(range, "dtype") && !fr_json_read_dtype(fr_json_member(range, "dtype"), &stated))
        stated = FERRULE_UNDEFINED;
    if (stated == FERRULE_UNDEFINED || (dtype != FERRULE_UNDEFINED && stated != dtype)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "\"dtype\" must name its type, which is %s",
                        ferrule_dtype_name(dtype));
    }
    for (int bound = 0; bound < FR_BOUND_COUNT; bound++) {
        fr_tensor *tensor = &bounds->tensors[bound][input];
        tensor->dtype = stated;
        if (!fr_json_read_shape(bound_member(range, shape_names, bound), &tensor->shape)) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "\"%s\" must be a shape, such as [1, 128]", shape_names[bound]);
        }
        const cJSON *values = bound_member(range, value_names, bound);
        if (values) FR_TRY(read_values(work, values, tensor));
    }
    return check_order(&bounds->tensors[FR_MIN][input].shape, &bounds->tensors[FR_OPT][input].shape,
                       &bounds->tensors[FR_MAX][input].shape);
}

static fr_status start_bounds(reading *work, const fr_graph *graph, fr_bounds *bounds) {
    for (int bound = 0; bound < FR_BOUND_COUNT; bound++) {
        FR_NEED(bounds->tensors[bound] = fr_arena_alloc(&work->arena, graph->inputs.count, sizeof(fr_tensor)));
    }
    return NULL;
}

static fr_status add_bounds(const fr_bounds *bounds, size_t count, const bool *keyed, fr_profile_list *profiles) {
    fr_inputs views[FR_BOUND_COUNT];
    for (int bound = 0; bound < FR_BOUND_COUNT; bound++) {
        views[bound] = (fr_inputs){NULL, bounds->tensors[bound], count, keyed};
    }
    fr_profile profile;
    FR_TRY(fr_profile_create(&views[FR_MIN], &views[FR_OPT], &views[FR_MAX], &profile));
    return fr_profiles_add(profiles, &profile);
}

static fr_status check_names(const cJSON *object, const fr_model *model) {
    if (!cJSON_IsObject(object)) return fr_error(FERRULE_INVALID_ARGUMENT, "expected an object of inputs by name");
    for (const cJSON *range = object->child; range; range = range->next) {
        size_t i = 0;
        while (i < model->inputs.count && strcmp(model->inputs.items[i].name, range->string) != 0) i++;
        if (i < model->inputs.count) continue;
        fr_text names = {0};
        for (i = 0; i < model->inputs.count; i++)
            fr_text_add(&names, "%s'%s'", i ? ", " : "", model->inputs.items[i].name);
        fr_status status = fr_error(FERRULE_INVALID_ARGUMENT, "the model has no input '%s'; it has %s", range->string,
                                    names.chars && !names.failed ? names.chars : "none");
        fr_text_free(&names);
        return status;
    }
    return NULL;
}

// An input whose declared shape is fixed needs no range.
static fr_status read_model_input(reading *work, const cJSON *object, fr_bounds *bounds, size_t input) {
    const ferrule_port *port = &work->edition->session->model->inputs.items[input];
    const cJSON *range = fr_json_member(object, port->name);
    if (port->kind != FERRULE_TENSOR) return NULL;
    fr_shape declared = {port->rank};
    for (int axis = 0; axis < port->rank; axis++) declared.dims[axis] = port->dims[axis];
    if (!range) {
        if (!fr_shape_is_known(&declared))
            return fr_error(FERRULE_INVALID_ARGUMENT, "it is dynamic, so it needs a range");
        for (int bound = 0; bound < FR_BOUND_COUNT; bound++)
            bounds->tensors[bound][input] = (fr_tensor){port->dtype, declared};
        return NULL;
    }
    FR_TRY(read_range(work, range, work->edition->program->graph->inputs.items[input], bounds, input));
    for (int bound = 0; bound < FR_BOUND_COUNT && port->rank > 0; bound++) {
        const fr_shape *shape = &bounds->tensors[bound][input].shape;
        bool fits = shape->rank == port->rank;
        for (int axis = 0; fits && axis < port->rank; axis++) {
            fits = port->dims[axis] < 0 || port->dims[axis] == shape->dims[axis];
        }
        if (fits) continue;
        return fr_error(FERRULE_INVALID_ARGUMENT, "%s is %s, but the model declares %s", shape_names[bound],
                        fr_shape_text(shape).chars, fr_shape_text(&declared).chars);
    }
    return NULL;
}

static fr_status derive_segments(reading *work, fr_bounds *bounds) {
    const fr_edition *edition = work->edition;
    if (edition->splitter) {
        FR_TRY(fr_splitter_narrow_range(edition->splitter, edition->program->graph, bounds->tensors[FR_MIN],
                                        bounds->tensors[FR_OPT], bounds->tensors[FR_MAX]));
    }
    fr_profile_list *lists = work->segments;
    for (const fr_program *program = edition->program; program; program = next_ordinary(program)) {
        if (work->derived || program != edition->program)
            FR_TRY(fr_derive_profiles(program, bounds, work->recorded, lists));
        lists += program->segments.count;
    }
    return NULL;
}

static fr_status read_model_profile(reading *work, const cJSON *object) {
    const fr_edition *edition = work->edition;
    fr_bounds bounds;
    FR_TRY(check_names(object, edition->session->model));
    FR_TRY(start_bounds(work, edition->program->graph, &bounds));
    for (size_t i = 0; i < edition->session->model->inputs.count; i++) {
        FR_TRY(fr_context(read_model_input(work, object, &bounds, i), "input '%s'",
                          edition->session->model->inputs.items[i].name));
    }
    FR_TRY(add_bounds(&bounds, edition->session->model->inputs.count, NULL, &work->inputs));
    return derive_segments(work, &bounds);
}

// Another partition may have a segment of the same name, but it fits only if it has the same inputs.
static bool profile_fits(const cJSON *object, const fr_segment *segment) {
    const fr_edge_list *inputs = &segment->graph->inputs;
    if (!cJSON_IsObject(object) || (size_t)cJSON_GetArraySize(object) != inputs->count) return false;
    for (size_t i = 0; i < inputs->count; i++) {
        const cJSON *range = fr_json_member(object, inputs->items[i]->name);
        bool needs_values = segment->keyed_inputs[i] && fr_dtype_can_be_keyed(inputs->items[i]->type.dtype);
        if (!range || (needs_values && !cJSON_IsNull(range) && !fr_json_member(range, value_names[FR_MIN])))
            return false;
    }
    return true;
}

static bool segments_fit(const fr_edition *edition, const cJSON *segments) {
    if (!cJSON_IsArray(segments) || (size_t)cJSON_GetArraySize(segments) != edition->program->segments.count)
        return false;
    size_t index = 0;
    for (const cJSON *entry = segments->child; entry; entry = entry->next, index++) {
        const char *name = cJSON_GetStringValue(fr_json_member(entry, "name"));
        const cJSON *profiles = fr_json_member(entry, "profiles");
        if (!name || strcmp(name, segment_at(edition, index)->name) != 0 || !cJSON_IsArray(profiles)) return false;
        for (const cJSON *object = profiles->child; object; object = object->next) {
            if (!profile_fits(object, segment_at(edition, index))) return false;
        }
    }
    return true;
}

static fr_status read_segment(reading *work, const cJSON *entry, size_t index) {
    const fr_segment *segment = segment_at(work->edition, index);
    const fr_edge_list *inputs = &segment->graph->inputs;
    for (const cJSON *object = fr_json_member(entry, "profiles")->child; object; object = object->next) {
        fr_bounds bounds;
        FR_TRY(start_bounds(work, segment->graph, &bounds));
        for (size_t i = 0; i < inputs->count; i++) {
            const fr_edge *edge = inputs->items[i];
            FR_TRY(fr_context(read_range(work, fr_json_member(object, edge->name), edge, &bounds, i), "input '%s'",
                              edge->name));
        }
        FR_TRY(add_bounds(&bounds, inputs->count, segment->keyed_inputs, &work->segments[index]));
    }
    return NULL;
}

static fr_status read_all(reading *work, const cJSON *root) {
    const cJSON *inputs = fr_json_member(root, "inputs"), *segments = fr_json_member(root, "segments"),
                *version = fr_json_member(root, "version");
    if (version && cJSON_GetNumberValue(version) != PROFILES_VERSION) {
        return fr_error(FERRULE_UNSUPPORTED, "this release reads version %d only", PROFILES_VERSION);
    }
    work->recorded = segments;
    work->derived = !segments_fit(work->edition, segments);
    if (work->derived && !inputs) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "%s",
                        segments ? "its segments are not this session's, and it has no \"inputs\" to go by instead"
                                 : "expected {\"inputs\": {NAME: {\"min\": SHAPE, \"opt\": SHAPE, \"max\": SHAPE}}}");
    }
    if (cJSON_IsArray(inputs)) {
        for (const cJSON *object = inputs->child; object; object = object->next)
            FR_TRY(read_model_profile(work, object));
    } else if (inputs) {
        FR_TRY(read_model_profile(work, inputs));
    }
    size_t index = 0;
    for (const cJSON *entry = work->derived ? NULL : segments->child; entry; entry = entry->next, index++) {
        FR_TRY(fr_context(read_segment(work, entry, index), "%s", segment_at(work->edition, index)->name));
    }
    return NULL;
}

fr_status fr_edition_read_profiles(fr_edition *edition, const cJSON *object) {
    size_t count = 0;
    for (const fr_program *program = edition->program; program; program = next_ordinary(program))
        count += program->segments.count;
    reading work = {.edition = edition, .segments = fr_alloc(count, sizeof *work.segments)};
    FR_NEED(work.segments);
    fr_status status = read_all(&work, object);
    if (!status) fr_cache_set_profiles(edition->cache, NULL, &work.inputs);
    fr_profile_list *list = work.segments;
    for (const fr_program *program = edition->program; program; program = next_ordinary(program)) {
        for (size_t i = 0; i < program->segments.count; i++, list++) {
            if (!status) fr_cache_set_profiles(edition->cache, program->segments.items[i]->slot, list);
            fr_profiles_free(list);
        }
    }
    fr_profiles_free(&work.inputs);
    fr_free(work.segments);
    fr_arena_free(&work.arena);
    return status;
}

fr_status fr_edition_derive_profiles(fr_edition *edition, fr_edition *source) {
    fr_json json = {0};
    fr_json_begin_object(&json, NULL);
    add_profiles(&json, "inputs", source->cache, NULL, source->program->graph);
    fr_json_begin_array(&json, "segments"); // which marks the ranges as recorded ones
    fr_json_end(&json);
    fr_json_end(&json);
    fr_status status = json.failed ? fr_out_of_memory() : fr_edition_read_profiles(edition, json.root);
    fr_json_free(&json);
    return status;
}
