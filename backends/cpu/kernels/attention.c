// The ends of attention: preparing rows, and turning their sums into results.
#include "cpu/kernels/attention_parts.h"

void list_rows(const cpu_attention_task *task, row_list *rows) {
    const cpu_attention_head *head = rows->head = task->head;
    rows->count = task->rows;
    int64_t query = task->first_row / head->group, member = task->first_row % head->group;
    cpu_key_range visible = cpu_visible_keys(head, query);
    for (int64_t row = 0, count = task->rows, group = head->group; row < count; row++) {
        rows->at[row].query = query;
        rows->at[row].member = member;
        rows->at[row].visible = visible;
        if (++member < group) continue;
        member = 0;
        query++;
        if (head->causal || head->window) visible = cpu_visible_keys(head, query);
    }
}

static void normalise(const cpu_head_transform *transform, float *x, int64_t size) {
    vec squares = vec_zero();
    for (int64_t i = 0; i < size; i += VEC_LANES) squares = vec_fma(vec_load(x + i), vec_load(x + i), squares);
    float factor = 1 / sqrtf(vec_reduce_add(squares) / (float)size + transform->epsilon);
    for (int64_t i = 0; i < size; i += VEC_LANES)
        vec_store_upto(x + i, vec_load(x + i) * factor * vec_load_upto(transform->weights + i, size - i), size - i);
}

static void rotate(const cpu_head_transform *transform, int64_t angle, float *x) {
    const int64_t pairs = transform->pairs;
    const float *cosines = transform->cosines + angle * pairs, *sines = transform->sines + angle * pairs;
    if (transform->interleaved) {
        VEC_LOOP
        for (int64_t i = 0; i < pairs; i++) {
            float a = x[2 * i], b = x[2 * i + 1];
            x[2 * i] = a * cosines[i] - b * sines[i];
            x[2 * i + 1] = a * sines[i] + b * cosines[i];
        }
        return;
    }
    for (int64_t i = 0; i < pairs; i += VEC_LANES) {
        int64_t left = pairs - i;
        vec a = vec_load_upto(x + i, left), b = vec_load_upto(x + pairs + i, left);
        vec cosine = vec_load_upto(cosines + i, left), sine = vec_load_upto(sines + i, left);
        vec_store_upto(x + i, a * cosine - b * sine, left);
        vec_store_upto(x + pairs + i, a * sine + b * cosine, left);
    }
}

void transform_row(const cpu_head_transform *transform, int64_t query, const float *source, int64_t size, float scale,
                   float *target) {
    bool is_plain = changes_nothing(transform);
    float first_scale = is_plain ? scale : 1;
    for (int64_t i = 0; i < size; i += VEC_LANES)
        vec_store(target + i, vec_load_upto(source + i, size - i) * first_scale);
    if (is_plain) return;
    if (transform->weights) normalise(transform, target, size);
    if (transform->pairs) rotate(transform, transform->angles[query], target);
    for (int64_t i = 0; i < size; i += VEC_LANES) vec_store(target + i, vec_load(target + i) * scale);
}

// Adds a later part of a row's keys to the partial of the earlier ones.
static void add_partial(float *sums, const float *more, int64_t padded) {
    float greatest = fmaxf(sums[padded], more[padded]);
    vec own = rescaling(vec_splat(sums[padded]), vec_splat(greatest));
    vec other = rescaling(vec_splat(more[padded]), vec_splat(greatest));
    for (int64_t i = 0; i < padded; i += VEC_LANES)
        vec_store(sums + i, vec_fma(vec_load(sums + i), own, vec_load(more + i) * other));
    sums[padded] = greatest;
    sums[padded + 1] = sums[padded + 1] * own[0] + more[padded + 1] * other[0];
}

void merge_partials(const cpu_attention_task *task, int64_t parts, int64_t stride) {
    const cpu_attention_head *head = task->head;
    const int64_t size = head->values.size, padded = cpu_padded_size(size);
    float *sums = task->partial;
    for (int64_t part = 0; parts > 1 && part < parts; part++) // other cores wrote them
        prefetch_floats(sums + part * stride, task->rows * cpu_partial_floats(size));
    for (int64_t row = task->first_row; row < task->first_row + task->rows; row++, sums += cpu_partial_floats(size)) {
        for (int64_t part = 1; part < parts; part++) add_partial(sums, sums + part * stride, padded);
        float *result = result_of(head, row / head->group, row % head->group);
        vec factor = final_factor(head, vec_splat(sums[padded + 1]));
        vec zeros = vec_zero(); // x * 0 is NaN if x is not finite, so this sum detects that
        for (int64_t i = 0; i < size; i += VEC_LANES) {
            vec x = vec_load_upto(sums + i, size - i) * factor;
            zeros = vec_fma(x, vec_zero(), zeros);
            vec_store_upto(result + i, x, size - i);
        }
        if (vec_any_nonzero(zeros)) repair_row(task, row, sums[padded + 1]);
    }
}

// Whether the adjustments alone make every score of the task's one row -infinity.
static bool is_wholly_masked(const cpu_attention_task *task) {
    row_list rows;
    list_rows(task, &rows);
    for (int64_t key = task->keys.first; key < task->keys.end; key += CPU_KEY_BLOCK) {
        score_block block = {&rows, key, fr_min(CPU_KEY_BLOCK, task->keys.end - key), task->workspace, CPU_KEY_BLOCK};
        memset(block.scores, 0, CPU_KEY_BLOCK * sizeof *block.scores);
        adjust_scores(&block);
        for (int64_t i = 0; i < block.keys; i++)
            if (block.scores[i] != -INFINITY) return false;
    }
    return true;
}

// The first result may have overflowed only because the weights were not normalised, or have taken a NaN from a key
// that only the task's other rows had to read. So the row goes through its own keys alone, twice.
void repair_row(const cpu_attention_task *failed, int64_t row, float total) {
    const cpu_attention_head *head = failed->head;
    float *workspace = failed->workspace;
    cpu_attention_task task = {
        head, row, 1, cpu_needed_keys(head, row, 1), .takes_sinks = true, .workspace = workspace};
    const int64_t size = head->values.size;
    float *result = result_of(head, row / head->group, row % head->group);
    if (head->first_key >= head->row.length || (head->masked_rows == FR_MASKED_ROWS_ZERO && is_wholly_masked(&task))) {
        memset(result, 0, (size_t)size * sizeof *result);
        return;
    }
    // If the weights are NaN, so is the result. But rounding to bfloat16 makes the largest floats infinite.
    const bool may_be_from_rounding = isnan(total) && failed->method && !cpu_is_int16(failed->method);
    if (!(total > 0) && head->masked_rows != FR_NAN_WEIGHTS_ZERO && !may_be_from_rounding) return;
    float *sums = workspace_partials(head, workspace, 0);
    sum_rows(&task, sums, NULL);
    total = sums[cpu_padded_size(size) + 1];
    float factor = total > 0 ? 1 / total : head->masked_rows == FR_NAN_WEIGHTS_ZERO ? 0 : NAN;
    sum_rows(&task, sums, &factor);
    memcpy(result, sums, (size_t)size * sizeof *result);
}

const cpu_attention_kernels CPU_KERNELS(attention) = {attend_rows, attend_panel, merge_partials, update_cache,
                                                      rank_keys};
