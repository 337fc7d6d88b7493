#include "cpu/converters/attention_step.h"

#include <inttypes.h>
#include <math.h>

#include "cpu/converters/attention_eviction.h"
#include "ops/rules.h"

typedef struct cache_memory {
    const fr_paged *paged;
    char *past, *present; // if it is dense
} cache_memory;

typedef struct attention_call {
    const cpu_attention_step *step;
    const cpu_context *context;
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    fr_attention_sizes sizes;
    cache_memory caches[CPU_CACHES];
    bool drops;              // a row evicts, so the presents are written after the queries have been answered
    cpu_attention_head head; // what all heads have in common, with the first one's addresses
    int64_t batch_strides[CPU_MAX_ADJUSTMENTS][2]; // of its masks
} attention_call;

static float *rows_of(const attention_call *call, const cpu_head_rows *rows, int64_t batch, int64_t head) {
    return (float *)cpu_at(call->context, rows->first) + batch * rows->batch_stride + head * rows->head_stride;
}

// The logical position of the first key in a row's pages.
static int64_t origin_of(const attention_call *call, const fr_paged *paged, int64_t batch) {
    return call->step->parameters.cache == FR_CACHE_CONCAT ? call->sizes.past - paged->rows[batch].length : 0;
}

// Head `index` of a dense tensor with this many positions, of which the first is `origin`.
static cpu_head_store dense_store(char *data, int64_t index, int64_t positions, int64_t size, bool is_f16,
                                  int64_t origin) {
    return (cpu_head_store){data ? data + index * positions * size * (is_f16 ? 2 : 4) : NULL, .origin = origin,
                            .position_stride = size, .element_stride = 1, .is_f16 = is_f16};
}

static cpu_head_store paged_store(const attention_call *call, const fr_paged *paged, int64_t batch, int64_t head,
                                  int64_t size) {
    return (cpu_head_store){
        .pages = paged->rows[batch].pages,
        .offset = (int64_t)paged->offset +
                  fr_page_index(paged->is_keys, size, head, 0, 0) * (int64_t)ferrule_dtype_size(paged->dtype),
        .origin = origin_of(call, paged, batch),
        .position_stride = fr_page_index(paged->is_keys, size, 0, 1, 0),
        .element_stride = fr_page_index(paged->is_keys, size, 0, 0, 1),
        .is_f16 = paged->dtype == FERRULE_FLOAT16,
    };
}

// Returns whether the past and the new positions are in one store.
static bool describe_cache(const attention_call *call, int which, int64_t batch, int64_t head, int64_t write_at,
                           cpu_head_cache *cache) {
    const cpu_attention_step *step = call->step;
    const fr_attention_sizes *z = &call->sizes;
    const cache_memory *memory = &call->caches[which];
    const int64_t index = batch * z->key_heads + head, size = cache->size;
    const bool is_f16 = step->is_f16[which], has_present = step->presents[which].kind != CPU_NO_OPERAND && !call->drops;
    float *added = z->added ? rows_of(call, &step->added[which], batch, head) : NULL;
    cache->source = added;
    cache->source_stride = step->added[which].position_stride;
    cache->past = memory->paged ? paged_store(call, memory->paged, batch, head, size)
                                : dense_store(memory->past, z->shares_past ? head : index, z->past, size, is_f16, 0);
    if (has_present && (memory->paged || memory->present == memory->past)) {
        cache->recent = cache->past;
        return true;
    }
    if (has_present) {
        cache->recent = dense_store(memory->present, index, z->present, size, is_f16, 0);
        cache->copy = cache->recent.data;
    } else if (step->scratch[which].buffer) {
        cache->recent =
            dense_store(cpu_at(call->context, step->scratch[which]), index, z->added, size, is_f16, write_at);
    } else {
        cache->recent = (cpu_head_store){(char *)added, .origin = write_at, .position_stride = cache->source_stride,
                                         .element_stride = 1};
        cache->source = NULL;
    }
    return false;
}

static void describe(const void *state, int64_t index, cpu_attention_head *head) {
    const attention_call *call = state;
    const cpu_attention_step *step = call->step;
    const int64_t batch = index / call->sizes.key_heads, key_head = index % call->sizes.key_heads;
    const int64_t first_head = key_head * call->head.group;
    *head = call->head;
    head->queries = rows_of(call, &step->queries, batch, first_head);
    head->result = rows_of(call, &step->result, batch, first_head);
    head->row = ((const fr_attention_row *)cpu_at(call->context, step->rows))[batch];
    head->in_place = describe_cache(call, CPU_KEYS, batch, key_head, head->row.write_at, &head->keys);
    head->in_place &= describe_cache(call, CPU_VALUES, batch, key_head, head->row.write_at, &head->values);
    head->first_key = fr_min(fr_max(head->keys.past.origin, head->values.past.origin), head->row.length);
    if (head->query_transform.pairs) {
        head->key_transform.angles += batch * (call->sizes.skipped + call->sizes.queries);
        head->query_transform.angles = head->key_transform.angles + call->sizes.skipped;
    }
    if (head->sinks) head->sinks += first_head * head->sink_stride;
    for (int i = 0; i < 2 * head->adjustment_count; i++) {
        cpu_score_mask *mask = &head->adjustments[i / 2].masks[i % 2];
        if (!mask->data) continue;
        int64_t offset = batch * call->batch_strides[i / 2][i % 2] + first_head * mask->head_stride;
        mask->data = (const char *)mask->data + offset * (int64_t)ferrule_dtype_size(mask->dtype);
    }
}

// Makes an input one of the masks of the head's last adjustment.
static void set_mask(attention_call *call, int slot, int input, float beyond) {
    const fr_tensor *tensor = call->in[input];
    const int index = call->head.adjustment_count - 1;
    int64_t dims[4] = {1, 1, 1, 1};
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        dims[4 - tensor->shape.rank + axis] = tensor->shape.dims[axis];
    if (input == FR_ATTENTION_PADDING) dims[0] = dims[2], dims[2] = 1;
    const bool is_ragged = call->step->parameters.ragged_masks || input == FR_ATTENTION_PADDING;
    call->batch_strides[index][slot] = dims[0] > 1 ? dims[1] * dims[2] * dims[3] : 0;
    const int64_t skipped = dims[2] > 1 ? (dims[2] - call->sizes.queries) * dims[3] : 0;
    const char *data = tensor->data ? tensor->data : (const void *)tensor; // no element of an empty one is read
    call->head.adjustments[index].masks[slot] = (cpu_score_mask){
        .data = data + skipped * (int64_t)ferrule_dtype_size(tensor->dtype),
        .dtype = tensor->dtype,
        .head_stride = dims[1] > 1 ? dims[2] * dims[3] : 0,
        .query_stride = dims[2] > 1 ? dims[3] : 0,
        .key_stride = is_ragged || dims[3] != 1,
        .keys = dims[3],
        .beyond = beyond,
    };
}

static cpu_adjustment *add_adjustment(cpu_attention_head *head, fr_adjustment_kind kind, float value) {
    cpu_adjustment *added = &head->adjustments[head->adjustment_count++];
    *added = (cpu_adjustment){kind, value};
    return added;
}

static void set_adjustments(attention_call *call) {
    const fr_attention_parameters *p = &call->step->parameters;
    const fr_tensor *mask = call->in[FR_ATTENTION_MASK];
    const bool has_flags = mask && mask->dtype == FERRULE_BOOL;
    cpu_attention_head *head = &call->head;
    cpu_set_scale(head, (float)call->sizes.scale);
    if (p->softcap != 0) add_adjustment(head, FR_CAP_SCORES, fabsf(p->softcap));
    if (call->in[FR_ATTENTION_BIAS]) {
        add_adjustment(head, FR_ADD_MASK, 0);
        set_mask(call, 0, FR_ATTENTION_BIAS, 0);
    }
    if (head->causal || head->window || has_flags || call->in[FR_ATTENTION_PADDING]) {
        memcpy(add_adjustment(head, FR_RULE_OUT, 0)->fills, p->fills, sizeof p->fills);
        if (has_flags) set_mask(call, 0, FR_ATTENTION_MASK, 0);
        if (call->in[FR_ATTENTION_PADDING]) set_mask(call, 1, FR_ATTENTION_PADDING, 0);
    }
    if (mask && !has_flags) {
        add_adjustment(head, FR_ADD_MASK, 0);
        set_mask(call, 0, FR_ATTENTION_MASK, -INFINITY);
    }
}

static const float *floats_of(const attention_call *call, int input) {
    return call->in[input] ? call->in[input]->data : NULL;
}

static cpu_head_transform transform_of(const attention_call *call, int weights, float epsilon) {
    return (cpu_head_transform){floats_of(call, weights),
                                epsilon,
                                floats_of(call, FR_ATTENTION_COS),
                                floats_of(call, FR_ATTENTION_SIN),
                                cpu_at(call->context, call->step->angles),
                                call->sizes.rotated / 2,
                                call->step->parameters.interleaved};
}

static void describe_all_heads(attention_call *call) {
    const cpu_attention_step *step = call->step;
    const fr_attention_parameters *p = &step->parameters;
    const fr_attention_sizes *z = &call->sizes;
    const fr_tensor *sinks = call->in[FR_ATTENTION_SINKS];
    call->head = (cpu_attention_head){
        .group = z->heads / z->key_heads,
        .query_stride = step->queries.position_stride,
        .query_head_stride = step->queries.head_stride,
        .result_stride = step->result.position_stride,
        .result_head_stride = step->result.head_stride,
        .query_transform = transform_of(call, FR_ATTENTION_Q_NORM, p->q_epsilon),
        .key_transform = transform_of(call, FR_ATTENTION_K_NORM, p->k_epsilon),
        .keys = {z->size},
        .values = {z->value_size},
        .present = z->present,
        .zeroes_the_rest = call->in[FR_ATTENTION_TOTAL],
        .causal = z->causal,
        .causal_queries = z->queries - z->last_sees_all,
        .lookahead = p->lookahead,
        .window = p->window,
        .may_skip = p->may_skip,
        .sinks = floats_of(call, FR_ATTENTION_SINKS),
        .sink_stride = sinks && fr_shape_count(&sinks->shape) > 1,
        .masked_rows = p->masked_rows,
    };
    set_adjustments(call);
}

// Pages hold only a row's own positions, and only those after its length may be written.
static fr_status check_pages(const attention_call *call, int which, int64_t batch, const fr_attention_row *row) {
    const fr_paged *paged = call->caches[which].paged;
    const fr_paged_row *own = &paged->rows[batch];
    const int64_t origin = origin_of(call, paged, batch), end = origin + own->length;
    const bool writes = row->added && call->step->presents[which].kind != CPU_NO_OPERAND;
    if (origin >= 0 && paged->is_keys == (which == CPU_KEYS) && row->length <= end + row->added &&
        (!row->added || row->write_at == end) && (!writes || own->length + row->added <= own->capacity))
        return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT,
                    "row %" PRId64 " has %" PRId64 " keys, and %" PRId64 " new ones at position %" PRId64
                    ", but its pages hold %" PRId64 " and have room for %" PRId64,
                    batch, row->length - origin, row->added, row->write_at - origin, own->length, own->capacity);
}

// Checks each row of the batch, and notes in the job how much work there is.
static fr_status read_rows(attention_call *call, cpu_attention_job *job) {
    const cpu_attention_step *step = call->step;
    const fr_attention_sizes *z = &call->sizes;
    fr_attention_row *rows = cpu_at(call->context, step->rows);
    int64_t *angles = cpu_at(call->context, step->angles), fewest = INT64_MAX;
    call->drops = false;
    for (int64_t batch = 0; batch < z->batch; batch++) {
        FR_TRY(fr_attention_row_at(&step->parameters, z, call->in, batch, &rows[batch]));
        call->drops |= rows[batch].dropped > 0;
        for (int64_t query = 0; z->rotated && query < z->skipped + z->queries; query++)
            *angles++ = fr_attention_angle(z, call->in, &rows[batch], batch, query);
        int64_t keys = rows[batch].length;
        for (int i = 0; i < CPU_CACHES; i++) {
            if (!call->caches[i].paged) continue;
            FR_TRY(check_pages(call, i, batch, &rows[batch]));
            keys = rows[batch].length - origin_of(call, call->caches[i].paged, batch);
        }
        if (step->parameters.may_skip && step->parameters.window && z->causal)
            keys = fr_min(keys, step->parameters.window + z->queries);
        job->keys = fr_max(job->keys, keys);
        fewest = fr_min(fewest, keys);
    }
    job->is_ragged = 4 * fewest < 3 * job->keys;
    for (int i = 0; i < CPU_CACHES; i++) {
        if (!call->drops && call->caches[i].present && call->caches[i].present != call->caches[i].past) {
            job->written = z->present;
            job->unread = z->present - fewest;
        } else if (step->presents[i].kind != CPU_NO_OPERAND || step->scratch[i].buffer) {
            job->written = fr_max(job->written, z->added);
        }
    }
    return NULL;
}

static fr_status fetch_rotations(const attention_call *call) {
    const cpu_attention_step *step = call->step;
    const fr_attention_sizes *z = &call->sizes;
    const int64_t *angles = cpu_at(call->context, step->angles), row_bytes = z->rotated / 2 * (int64_t)sizeof(float);
    for (int i = 0; i < 2; i++) {
        for (int64_t at = 0; step->rotations[i] && at < z->batch * (z->skipped + z->queries); at++) {
            const fr_weight *weight = step->inputs[FR_ATTENTION_COS + i].edge->weight;
            FR_TRY(fr_cpu_table_fetch(step->rotations[i], weight, &(int64_t){angles[at] * row_bytes}, 1));
        }
    }
    return NULL;
}

static fr_status find_caches(attention_call *call) {
    const cpu_attention_step *step = call->step;
    for (int i = 0; i < CPU_CACHES; i++) {
        const fr_tensor *past = call->in[FR_ATTENTION_PAST_K + i];
        ferrule_value *value = fr_cpu_operand_value(call->context, &step->inputs[FR_ATTENTION_PAST_K + i]);
        call->caches[i] = (cache_memory){value ? value->paged : NULL, past ? past->data : NULL};
        if (call->caches[i].paged) {
            FR_CHECK_SUPPORT(!step->parameters.evicts, "a cache that evicts cannot be paged");
            FR_CHECK_INPUT(!call->sizes.shares_past, "each row needs pages of its own");
            FR_TRY(fr_cpu_operand_pass(call->context, &step->presents[i], value));
            continue;
        }
        fr_shape shape = fr_attention_output_shape(&call->sizes, call->in, FR_ATTENTION_PRESENT_K + i);
        void *present;
        FR_TRY(fr_cpu_operand_memory(call->context, &step->presents[i], &shape, &present));
        call->caches[i].present = present;
    }
    return NULL;
}

static void evict(const attention_call *call) {
    const cpu_attention_step *step = call->step;
    for (int i = 0; i < CPU_CACHES; i++) {
        const cache_memory *memory = &call->caches[i];
        int64_t bytes = (i == CPU_KEYS ? call->sizes.size : call->sizes.value_size) * (step->is_f16[i] ? 2 : 4);
        if (!memory->present) continue;
        fr_cpu_evict(call->context, &(cpu_eviction){&call->sizes, cpu_at(call->context, step->rows), memory->past,
                                                    cpu_at(call->context, step->scratch[i]), memory->present, bytes});
    }
}

static fr_status attend(attention_call *call) {
    const cpu_attention_step *step = call->step;
    fr_tensor tensors[FR_ATTENTION_INPUTS];
    for (size_t at = 0; at < sizeof *step; at += FR_ALIGNMENT) __builtin_prefetch((const char *)step + at);
    for (int i = 0; i < FR_ATTENTION_PAST_K; i++) call->in[i] = step->shapes[i].dtype ? &step->shapes[i] : NULL;
    for (int i = FR_ATTENTION_PAST_K; i < FR_ATTENTION_INPUTS; i++)
        call->in[i] = fr_cpu_operand_tensor(call->context, &step->inputs[i], &tensors[i]);
    FR_TRY(fr_attention_measure(&step->parameters, call->in, &call->sizes));
    FR_TRY(find_caches(call));
    cpu_attention_job job = {describe, call};
    FR_TRY(read_rows(call, &job));
    FR_TRY(fetch_rotations(call));
    describe_all_heads(call);
    fr_cpu_attend(&step->plan, call->context, &job);
    if (call->drops) evict(call);
    return NULL;
}

fr_status fr_cpu_run_attention(const void *params, const cpu_context *context) {
    attention_call call; // not zeroed, because it is large and `attend` fills it in
    call.step = params;
    call.context = context;
    fr_status status = attend(&call);
    return status ? fr_node_context(status, call.step->node) : NULL;
}
