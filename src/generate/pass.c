// One run of a decoder: each row reads the same number of tokens.
#include "base/numbers.h"
#include "generate/generator.h"
#include "graph/element.h"
#include "graph/pointer_buffer.h"
#include "onnx/ports.h"
#include "session/call.h"

// A dense cache that is written at each row's length grows by this many positions, so that its shape seldom changes.
#define ROOM_STEP 256

typedef struct run {
    const fr_pass *pass;
    const ferrule_generator *generator;
    const fr_decoder *decoder;
    fr_arena arena;
    int64_t *lengths;     // of each row before the pass
    int64_t longest;      // of those
    fr_cache_batch batch; // its extent is that of the past
    int64_t total;        // the extent of the present
    ferrule_value **inputs, **outputs;
    fr_logits *logits;
} run;

// The extent of a cache that has room past its length, or 0 if it has none.
static int64_t room_for(const run *work) {
    const ferrule_generator *generator = work->generator;
    if (generator->fixed_room || !generator->has_room || work->pass->starts_over) return generator->fixed_room;
    int64_t needed = 0;
    for (int64_t row = 0; row < work->pass->row_count; row++)
        needed = fr_max(needed, (int64_t)work->pass->rows[row]->tokens.count);
    int64_t room = fr_round_up(needed, ROOM_STEP);
    if (fr_is_past_switch(generator, room) && !fr_is_past_switch(generator, needed)) room = generator->switch_length;
    return generator->context_length ? fr_min(room, generator->context_length) : room;
}

static fr_status measure(run *work) {
    const fr_pass *pass = work->pass;
    size_t rows = (size_t)pass->row_count;
    fr_kv_cache **caches = fr_arena_alloc(&work->arena, rows, sizeof *caches);
    FR_NEED(caches && (work->lengths = fr_arena_alloc(&work->arena, rows, sizeof *work->lengths)));
    for (size_t row = 0; row < rows; row++) {
        caches[row] = &pass->rows[row]->cache;
        work->lengths[row] = pass->starts_over ? 0 : caches[row]->length;
        work->longest = fr_max(work->longest, work->lengths[row]);
    }
    int64_t room = room_for(work);
    work->batch = (fr_cache_batch){&work->generator->self, caches, pass->row_count, room ? room : work->longest};
    work->total = room ? room : work->longest + pass->token_count;
    return NULL;
}

// ---- Inputs ----

static fr_shape shape_for(const run *work, fr_role role, int declared_rank) {
    int64_t rows = work->pass->row_count, count = work->pass->token_count;
    switch (role) {
    case FR_TOKENS:
    case FR_POSITIONS: return (fr_shape){2, {rows, count}};
    case FR_MASK: return (fr_shape){2, {rows, work->total}};
    case FR_CACHE_PLACES: return (fr_shape){1, {count}};
    case FR_PAST_LENGTHS:
    case FR_LENGTHS:
    case FR_LAST_PLACES: return (fr_shape){declared_rank == 2 ? 2 : 1, {rows, 1}};
    default: return (fr_shape){declared_rank == 1, {1}};
    }
}

// The element of any role but the mask at [row, at].
static int64_t number_for(const run *work, fr_role role, int64_t row, int64_t at) {
    int64_t length = work->lengths[row], count = work->pass->token_count;
    switch (role) {
    case FR_TOKENS: return work->pass->rows[row]->tokens.items[length + at];
    case FR_POSITIONS: return length + at;
    case FR_CACHE_PLACES: return work->longest + at;
    case FR_PAST_LENGTHS: return length;
    case FR_LENGTHS: return length + count;
    case FR_LAST_PLACES: return length + count - 1;
    case FR_TOTAL: return work->total;
    case FR_USES_PAST: return !work->pass->starts_over;
    default: return 1;
    }
}

// It is as long as the text, so its ones are copied in runs that double, whatever its type.
static void fill_mask(const run *work, const fr_tensor *mask) {
    size_t size = ferrule_dtype_size(mask->dtype);
    memset(mask->data, 0, fr_tensor_bytes(mask));
    for (int64_t row = 0; row < work->pass->row_count; row++) {
        int64_t ones = work->lengths[row] + work->pass->token_count;
        int64_t first = row * work->total + (work->generator->self.pads_right ? 0 : work->total - ones);
        char *start = (char *)mask->data + (size_t)first * size;
        fr_set_real(mask, first, 1);
        for (int64_t done = 1; done < ones; done *= 2)
            memcpy(start + (size_t)done * size, start, (size_t)fr_min(done, ones - done) * size);
    }
}

static fr_status feed_role(const run *work, fr_role role) {
    int input = work->decoder->inputs[role];
    if (input == FR_ABSENT) return NULL;
    const fr_model *model = work->decoder->session->model;
    const ferrule_port *port = &model->inputs.items[input];
    fr_shape shape = shape_for(work, role, port->rank);
    FR_TRY(fr_value_create(port->dtype, &shape, &work->inputs[input]));
    const fr_tensor *tensor = &work->inputs[input]->tensor;
    int64_t count = fr_shape_count(&shape),
            width = role == FR_CACHE_PLACES ? count : fr_shape_span(&shape, 1, shape.rank);
    if (role == FR_MASK) fill_mask(work, tensor);
    for (int64_t i = 0; role != FR_MASK && i < count; i++)
        fr_set_real(tensor, i, (double)number_for(work, role, i / width, i % width));
    return fr_check_input(model, (size_t)input, work->inputs[input]);
}

// The branch of a merged decoder that takes no past must still be fed one.
static fr_status feed_empty(const run *work, const fr_cache_form *form, int64_t extent) {
    fr_kv_cache empty = {0};
    return fr_dense_feed(&(fr_cache_batch){form, (fr_kv_cache *[]){&empty}, 1, extent}, work->inputs);
}

static fr_status feed(run *work) {
    const fr_pass *pass = work->pass;
    const ferrule_generator *generator = work->generator;
    FR_NEED(work->inputs = fr_arena_alloc(&work->arena, fr_feed_count(work->decoder->session), sizeof *work->inputs));
    for (fr_role role = 0; role < FR_ENCODER_STATES; role++) FR_TRY(feed_role(work, role));
    if (generator->encoder)
        FR_TRY(fr_source_texts_feed(work->decoder, pass->rows, pass->row_count, &work->arena, work->inputs));
    if (!pass->starts_over) return fr_cache_feed(&work->batch, pass->token_count, &work->arena, work->inputs);
    if (work->decoder->session != generator->decoder.session) return NULL;
    FR_TRY(feed_empty(work, &generator->self, work->batch.extent));
    return feed_empty(work, &generator->cross, 0);
}

// ---- The run ----

static int output_of(const run *work, const fr_cache_tensor *tensor) {
    return work->pass->starts_over ? tensor->first_output : tensor->output;
}

static void ask_for(const run *work, const fr_cache_form *form, bool *wanted, fr_space **spaces) {
    for (size_t i = 0; i < form->tensors.count; i++) {
        int output = output_of(work, &form->tensors.items[i]);
        wanted[output] = true;
        spaces[output] = form->space;
    }
}

// Gives each past as the destination of its present, or sets NULL if the run may not write into them.
static fr_status find_destinations(run *work, size_t count, ferrule_value ***destinations) {
    const fr_cache_form *form = &work->generator->self;
    *destinations = NULL;
    if (!work->generator->has_room || form->space || work->pass->starts_over) return NULL;
    if (!fr_dense_is_private(&work->batch)) return NULL;
    FR_NEED(*destinations = fr_arena_alloc(&work->arena, count, sizeof **destinations));
    for (size_t i = 0; i < form->tensors.count; i++) {
        const fr_cache_tensor *tensor = &form->tensors.items[i];
        if (tensor->appends_in_place) (*destinations)[tensor->output] = work->inputs[tensor->input];
    }
    return NULL;
}

static fr_status call_decoder(run *work, bool makes_cross) {
    const ferrule_generator *generator = work->generator;
    size_t count = work->decoder->session->model->outputs.count;
    bool *wanted = fr_arena_alloc(&work->arena, count, sizeof *wanted);
    fr_space **spaces = fr_arena_alloc(&work->arena, count, sizeof *spaces);
    FR_NEED(wanted && spaces && (work->outputs = fr_arena_alloc(&work->arena, count, sizeof *work->outputs)));
    wanted[work->decoder->logits] = true;
    ask_for(work, &generator->self, wanted, spaces);
    if (makes_cross) ask_for(work, &generator->cross, wanted, spaces);
    ferrule_value **destinations;
    FR_TRY(find_destinations(work, count, &destinations));
    fr_plan_call call = {work->inputs, work->outputs, destinations,
                         .wanted = memchr(wanted, false, count) ? wanted : NULL,
                         .spaces = generator->self.space || generator->cross.space ? spaces : NULL};
    return fr_session_call(work->decoder->session, &(fr_execution){.stop = work->pass->stop}, &call);
}

// ---- Results ----

// The output is shared as it is if it has nothing but float32 last rows. Otherwise those are copied out of it.
static fr_status take_logits(run *work) {
    ferrule_value *output = work->outputs[work->decoder->logits];
    const fr_tensor *all = &output->tensor;
    int64_t rows = work->pass->row_count, size = work->generator->vocabulary_size;
    int rank = (int)ferrule_tensor_rank(output);
    int64_t positions =
        rank >= 2 && all->shape.dims[rank - 1] == size ? fr_shape_count(&all->shape) / (rows * size) : 0;
    if (!fr_dtype_is_float(all->dtype) || (positions != 1 && positions != work->pass->token_count)) {
        return fr_error(FERRULE_UNSUPPORTED, "the model's logits are %s %s, and not [batch, length, %lld]",
                        ferrule_dtype_name(all->dtype), fr_shape_text(&all->shape).chars, (long long)size);
    }
    FR_NEED(work->logits = fr_arena_alloc(&work->arena, (size_t)rows, sizeof *work->logits));
    for (int64_t row = 0; row < rows; row++) {
        int64_t first = ((row + 1) * positions - 1) * size;
        fr_logits *logits = &work->logits[row];
        if (positions == 1 && all->dtype == FERRULE_FLOAT32) {
            *logits = (fr_logits){ferrule_value_retain(output), (const float *)all->data + first};
            continue;
        }
        FR_TRY(fr_value_create(FERRULE_FLOAT32, &(fr_shape){1, {size}}, &logits->holder));
        float *numbers = logits->holder->tensor.data;
        for (int64_t i = 0; i < size; i++) {
            numbers[i] = all->dtype == FERRULE_FLOAT16 ? fr_float16_to_float(((const uint16_t *)all->data)[first + i])
                                                       : (float)fr_get_real(all, first + i);
        }
        logits->numbers = numbers;
    }
    return NULL;
}

static fr_status take_presents(run *work) {
    const fr_cache_form *form = &work->generator->self;
    for (int64_t row = 0; row < work->batch.count; row++) work->lengths[row] += work->pass->token_count;
    if (form->pool && !work->pass->starts_over) { // the run wrote them into the pages
        for (int64_t row = 0; row < work->batch.count; row++) work->batch.rows[row]->length = work->lengths[row];
        return NULL;
    }
    ferrule_value **values = fr_arena_alloc(&work->arena, form->tensors.count, sizeof *values);
    FR_NEED(values);
    for (size_t i = 0; i < form->tensors.count; i++)
        values[i] = work->outputs[output_of(work, &form->tensors.items[i])];
    work->batch.extent = work->total;
    return fr_cache_store(&work->batch, values, work->lengths);
}

static fr_status compute(run *work) {
    fr_source_text *source = work->pass->rows[0]->source;
    bool makes_cross = source && !source->cross;
    FR_TRY(measure(work));
    FR_TRY(feed(work));
    FR_TRY(call_decoder(work, makes_cross));
    FR_TRY(take_logits(work));
    if (makes_cross) FR_TRY(fr_source_text_keep_cross(work->generator, source, work->outputs));
    return take_presents(work);
}

fr_status fr_pass_run(const fr_pass *pass) {
    const ferrule_generator *generator = pass->rows[0]->generator;
    run work = {pass, generator, pass->starts_over ? &generator->starter : &generator->decoder};
    fr_status status = compute(&work);
    for (int64_t row = 0; row < pass->row_count; row++) {
        fr_sequence *sequence = pass->rows[row];
        if (status) fr_kv_cache_truncate(&generator->self, &sequence->cache, sequence->cache.length);
        if (work.logits) ferrule_value_release(status ? work.logits[row].holder : sequence->logits.holder);
        if (work.logits && !status) sequence->logits = work.logits[row];
    }
    if (work.inputs) fr_values_clear(work.inputs, fr_feed_count(work.decoder->session));
    if (work.outputs) fr_values_clear(work.outputs, work.decoder->session->model->outputs.count);
    fr_arena_free(&work.arena);
    return status;
}
