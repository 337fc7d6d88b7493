// Opening a generator: its sessions, and how it is to keep caches and make batches.
#include "generate/generator.h"

#include "base/json.h"
#include "base/numbers.h"
#include "bundle/bundle.h"
#include "session/cache_ports.h"

// ---- Sessions ----

static fr_status edit_decoder(void *context, fr_model *model) {
    ferrule_generator *generator = context;
    FR_TRY(fr_keep_whole_caches(model->graph));
    int logits = fr_find_logits(model, &generator->config);
    return logits == FR_ABSENT ? NULL : fr_keep_last_row(model, logits, &generator->has_last_row_only);
}

static fr_status open_sessions(ferrule_generator *generator, ferrule_runtime *runtime, const ferrule_options *options) {
    const fr_model_files *files = &generator->files;
    fr_model_edit edit = {edit_decoder, generator};
    FR_TRY(fr_session_open_edited(runtime, files->decoder, options, edit, &generator->decoder.session));
    if (generator->decoder.session->settings.outputs.count)
        return fr_error(FERRULE_INVALID_ARGUMENT, "option outputs: a generator chooses the outputs that it needs");
    if (files->starter)
        FR_TRY(fr_session_open_edited(runtime, files->starter, options, edit, &generator->starter.session));
    if (!fr_decoder_needs_encoder(generator->decoder.session->model)) return NULL;
    if (!files->encoder) {
        return fr_error(FERRULE_INVALID_MODEL,
                        "'%s' decodes what an encoder gives, but has no encoder_model.onnx beside it", files->decoder);
    }
    FR_TRY(ferrule_session_open(runtime, files->encoder, options, &generator->encoder));
    if (generator->encoder->model->outputs.count) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "the encoder '%s' has no output", files->encoder);
}

// ---- Sizes ----

static fr_status settle_sizes(const fr_model_config *config, fr_cache_form *form) {
    for (size_t i = 0; i < form->tensors.count; i++) {
        fr_cache_tensor *tensor = &form->tensors.items[i];
        bool has_heads = tensor->length_axis != FR_ABSENT && tensor->shape.rank >= 4;
        for (int axis = 0; axis < tensor->shape.rank; axis++) {
            int64_t *size = &tensor->shape.dims[axis];
            if (*size > 0 || axis == tensor->batch_axis || axis == tensor->length_axis) continue;
            if (has_heads) *size = axis < tensor->length_axis ? config->kv_heads : config->head_size;
            if (*size > 0) continue;
            return fr_error(FERRULE_INVALID_MODEL,
                            "the size of axis %d of the input '%s' is not declared; put the model's config.json or "
                            "genai_config.json beside it",
                            axis, tensor->name);
        }
    }
    return NULL;
}

static int64_t last_size(const fr_shape *shape) {
    return shape->rank > 0 ? shape->dims[shape->rank - 1] : FR_UNKNOWN;
}

// Each pass checks it. A configuration comes last, because exporters may pad the vocabulary.
static fr_status settle_vocabulary(ferrule_generator *generator) {
    const ferrule_session *session = generator->decoder.session;
    int logits = generator->decoder.logits;
    int64_t size = last_size(&session->model->graph->outputs.items[logits]->shape);
    if (size <= 0) size = last_size(&session->edition->program->graph->outputs.items[logits]->shape);
    if (size <= 0) size = generator->config.vocabulary_size;
    generator->vocabulary_size = size;
    if (size > 0 && size <= INT32_MAX) return NULL;
    return fr_error(FERRULE_INVALID_MODEL,
                    "the size of the vocabulary is not declared; put the model's config.json or genai_config.json "
                    "beside it");
}

static int64_t lower_limit(int64_t a, int64_t b) {
    return a > 0 && b > 0 ? fr_min(a, b) : fr_max(fr_max(a, b), 0);
}

// A cache of fixed size is written in place, so the model must be told where.
static fr_status settle_room(ferrule_generator *generator, const fr_graph_facts *facts) {
    const int *inputs = generator->decoder.inputs;
    for (size_t i = 0; i < generator->self.tensors.count; i++) {
        const fr_cache_tensor *tensor = &generator->self.tensors.items[i];
        if (tensor->length_axis == FR_ABSENT || tensor->shape.dims[tensor->length_axis] <= 0) continue;
        int64_t room = tensor->shape.dims[tensor->length_axis];
        bool is_told = facts->appends_at_length || inputs[FR_CACHE_PLACES] != FR_ABSENT;
        if (!is_told || (generator->fixed_room && generator->fixed_room != room)) {
            return fr_error(FERRULE_UNSUPPORTED,
                            "the input '%s' has a fixed length of %lld; export the model with that axis dynamic",
                            tensor->name, (long long)room);
        }
        generator->fixed_room = room;
    }
    int64_t limit = lower_limit(generator->config.context_length, facts->table_length);
    generator->context_length = lower_limit(limit, generator->fixed_room);
    return NULL;
}

// ---- Batches ----

// A model that appends at each row's length needs nothing but those lengths. One that concatenates takes short rows
// padded on the left, if a mask hides the padding and its positions are given and do not come from the cache's shape.
static void settle_batches(ferrule_generator *generator, const fr_graph_facts *facts) {
    bool pads_right = generator->self.pads_right = facts->appends_at_length || generator->fixed_room;
    bool can_pad = pads_right ? !facts->sees_padded_length : facts->reads_positions;
    generator->is_ragged = can_pad && facts->reads_mask && !facts->sees_other_lengths;
    generator->has_room = facts->needs_room || generator->fixed_room || (pads_right && can_pad);
    generator->switch_length = generator->fixed_room ? 0 : facts->switch_length;
    generator->can_pad_source = facts->reads_encoder_mask;
    generator->decoder.one_row |= facts->mixes_rows;
}

// ---- Where caches are kept ----

static bool has_float32_layer(const fr_choices *choices) {
    for (size_t i = 0; i < choices->layers.count; i++)
        if (choices->layers.items[i]->choice.precision == FR_PRECISION_F32) return true;
    return false;
}

static ferrule_dtype page_dtype(const ferrule_session *session, const fr_cache_form *form) {
    const char *precision = session->settings.precision;
    const fr_choices *choices = &session->edition->choices;
    // tf32 promises float32's range, and a budget of error was measured with float32 caches.
    if (strcmp(precision, "f32") != 0 && strcmp(precision, "tf32") != 0 && !has_float32_layer(choices) &&
        choices->outcome.max_error == 0)
        return FERRULE_FLOAT16;
    for (size_t i = 0; i < form->tensors.count; i++) {
        if (form->tensors.items[i].dtype != FERRULE_FLOAT16) return FERRULE_FLOAT32;
    }
    return FERRULE_FLOAT16;
}

// The memory of the first device that has its own, or NULL.
static fr_space *space_of(const ferrule_session *session) {
    const fr_step_list *segments = &session->edition->program->segments;
    for (size_t i = 0; i < segments->count; i++) {
        fr_space *space = segments->items[i]->part->segment.candidates[0]->space;
        if (space) return space;
    }
    return NULL;
}

// Pages serve only if all of the form's tensors take them.
static fr_status place_form(const ferrule_session *session, const fr_cache_port *ports, fr_cache_use use,
                            fr_cache_form *form) {
    bool takes_pages = form->tensors.count && use != FR_NO_PAGES;
    for (size_t i = 0; i < form->tensors.count; i++) {
        fr_cache_tensor *tensor = &form->tensors.items[i];
        const fr_cache_port *port = &ports[tensor->input];
        takes_pages &= port->use == use && tensor->shape.rank == 4 && tensor->length_axis == 2 &&
                       (use == FR_PAGES_READ_ONLY || port->present == tensor->output);
        tensor->appends_in_place = port->in_place && port->present == tensor->output;
        tensor->is_keys = port->holds_keys;
    }
    if (takes_pages) return fr_cache_form_use_pages(form, page_dtype(session, form));
    form->space = space_of(session);
    return NULL;
}

static fr_status place_caches(ferrule_generator *generator, const fr_graph_facts *facts) {
    ferrule_session *session = generator->decoder.session;
    const fr_cache_port *ports;
    FR_TRY(fr_edition_cache_ports(session->edition, &ports));
    fr_cache_use use = generator->self.pads_right ? FR_PAGES_AT_LENGTH : FR_PAGES_CONCAT;
    // The shape of a paged value shows no room.
    if (generator->fixed_room || facts->needs_room) use = FR_NO_PAGES;
    FR_TRY(place_form(session, ports, use, &generator->self));
    generator->has_room &= !generator->self.pool;
    return place_form(session, ports, FR_PAGES_READ_ONLY, &generator->cross);
}

// ---- Opening and closing ----

static fr_status understand(ferrule_generator *generator) {
    fr_graph_facts facts;
    FR_TRY(fr_generator_find_ports(generator));
    FR_TRY(fr_graph_facts_find(generator, &facts));
    FR_TRY(settle_sizes(&generator->config, &generator->self));
    FR_TRY(settle_sizes(&generator->config, &generator->cross));
    FR_TRY(settle_vocabulary(generator));
    FR_TRY(settle_room(generator, &facts));
    settle_batches(generator, &facts);
    return place_caches(generator, &facts);
}

ferrule_status *ferrule_generator_open(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                       ferrule_generator **generator) {
    if (!path || !generator)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a path and a place for the generator are needed");
    ferrule_generator *made = *generator = fr_alloc(1, sizeof *made);
    FR_NEED(made);
    atomic_init(&made->references, 1);
    fr_status status = fr_find_model_files(path, &made->arena, &made->files, &made->config);
    if (!status) status = open_sessions(made, runtime, options);
    if (!status) status = fr_context(understand(made), "%s", made->files.decoder);
    if (status) {
        ferrule_generator_release(made);
        *generator = NULL;
    }
    return status;
}

void ferrule_generator_release(ferrule_generator *generator) {
    if (!generator || atomic_fetch_sub(&generator->references, 1) != 1) return;
    fr_page_pool_free(generator->self.pool);
    fr_page_pool_free(generator->cross.pool);
    ferrule_session_release(generator->decoder.session);
    ferrule_session_release(generator->starter.session);
    ferrule_session_release(generator->encoder);
    fr_arena_free(&generator->arena);
    fr_free(generator);
}

// ---- What it tells of itself ----

const char *ferrule_generator_folder(const ferrule_generator *generator) {
    return generator ? generator->files.folder : NULL;
}

size_t ferrule_generator_vocabulary_size(const ferrule_generator *generator) {
    return generator ? (size_t)generator->vocabulary_size : 0;
}

size_t ferrule_generator_context_length(const ferrule_generator *generator) {
    return generator ? (size_t)generator->context_length : 0;
}

const int64_t *ferrule_generator_stop_tokens(const ferrule_generator *generator, size_t *count) {
    if (count) *count = generator ? generator->config.stop_tokens.count : 0;
    return generator ? generator->config.stop_tokens.items : NULL;
}

int64_t ferrule_generator_start_token(const ferrule_generator *generator) {
    return generator && generator->encoder ? generator->config.start_token : -1;
}

ferrule_session *ferrule_generator_decoder(const ferrule_generator *generator) {
    return generator ? generator->decoder.session : NULL;
}

ferrule_session *ferrule_generator_encoder(const ferrule_generator *generator) {
    return generator ? generator->encoder : NULL;
}

ferrule_status *ferrule_generator_describe(ferrule_generator *generator, char **json) {
    if (!generator || !json)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a generator and a place for the text are needed");
    *json = NULL;
    const fr_cache_form *self = &generator->self;
    fr_json out = {0};
    fr_json_begin_object(&out, NULL);
    fr_json_string(&out, "cache", self->pool ? "paged" : "dense");
    fr_json_string(&out, "cache_dtype",
                   ferrule_dtype_name(self->pool ? self->page_dtype : self->tensors.items[0].dtype));
    fr_json_number(&out, "cache_bytes",
                   (double)(fr_page_pool_bytes(self->pool) + fr_page_pool_bytes(generator->cross.pool)));
    fr_json_bool(&out, "last_row_only", generator->has_last_row_only);
    fr_json_bool(&out, "ragged_batches", generator->is_ragged && !generator->decoder.one_row);
    fr_json_end(&out);
    return fr_json_finish(&out, json);
}
