// NonMaxSuppression. Each class of each image is a task, which takes its boxes from the best score down and keeps those
// that overlap no kept one too much. Two things spare it most of the work:
//
// - Scores are found and sorted in *bands*, so where few boxes are wanted, most are never sorted.
// - Kept boxes are listed by *strip* of the first axis, and a box is tested only against those of the strips that it
//   touches. torchvision moves each class to a region of its own and suppresses them all at once, so this matters.
#include "ops/nn/suppression.h"

#include <math.h>

#include "cpu/converters/converters.h"
#include "cpu/kernels/select.h"
#include "cpu/sizing_step.h"
#include "cpu/sort_keys.h"
#include "ops/rules.h"

#define SAMPLES 128       // of the scores, which place the bands' edges
#define BAND_GROWTH 4     // each band is this much larger than the last, and the first than the boxes that are wanted
#define KEPT_PER_STRIP 32 // there are no more strips than would have this many boxes each
#define MOST_STRIPS 1024

typedef struct strip {
    int64_t first, last; // blocks, or -1
} strip;

// What one thread works with.
typedef struct workspace {
    uint64_t *keys; // with as much room again, for sorting
    FR_LIST(cpu_box_block) blocks;
    FR_LIST(int32_t) kept; // by all of its tasks
    bool is_out_of_memory;
    strip strips[MOST_STRIPS];
    int strip_count;
    double origin, scale; // of the strips
} workspace;

typedef struct selection {
    int thread;
    size_t begin, end; // in its `kept`
} selection;

typedef struct suppression_job {
    fr_suppression s;
    int32_t least_rank;
    workspace *workspaces;
    selection *selections; // by task
} suppression_job;

// ---- Boxes ----

// Returns false for a box that can overlap no other, because it is empty or its area is not finite.
static inline bool read_box(const float *numbers, bool centred, cpu_box *box) {
    for (int axis = 0; axis < 2; axis++) {
        const float a = numbers[axis], b = numbers[axis + 2], half = b / 2;
        box->low[axis] = centred ? a - half : a < b ? a : b;
        box->high[axis] = centred ? a + half : a > b ? a : b;
    }
    const float first_side = box->high[0] - box->low[0];
    box->area = first_side * (box->high[1] - box->low[1]);
    return first_side > 0 && box->area > 0 && box->area < INFINITY;
}

// Makes strips that are twice as wide as the average box among a sample of the band.
static void lay_out_strips(workspace *w, const fr_suppression *s, const float *boxes, int64_t count) {
    const int64_t most = fr_min(fr_min(count, s->most_boxes) / KEPT_PER_STRIP, MOST_STRIPS);
    double low = INFINITY, high = -INFINITY, widths = 0, seen = 0;
    for (int64_t i = 0; most > 4 && i < count; i += 1 + count / 256) {
        cpu_box box;
        if (!read_box(boxes + 4 * (int64_t)(uint32_t)w->keys[i], s->centred, &box)) continue;
        low = box.low[0] < low ? box.low[0] : low;
        high = box.high[0] > high ? box.high[0] : high;
        widths += (double)box.high[0] - box.low[0];
        seen++;
    }
    w->strip_count = seen > 0 ? (int)fmax(fmin((high - low) * seen / widths / 2, (double)most), 1) : 1;
    w->origin = seen > 0 ? low : 0;
    w->scale = seen > 0 ? w->strip_count / (high - low) : 0;
    for (int i = 0; i < w->strip_count; i++) w->strips[i] = (strip){-1, -1};
    w->blocks.count = 0;
}

// It never decreases, so boxes that overlap share a strip. The outer strips reach to infinity.
static inline int strip_at(const workspace *w, float coordinate) {
    const double place = (coordinate - w->origin) * w->scale, last = w->strip_count - 1;
    return (int)(place < 0 ? 0 : place > last ? last : place);
}

static bool add_to_strip(workspace *w, strip *list, const cpu_box *box) {
    if (list->last < 0 || w->blocks.items[list->last].count == CPU_BLOCK_BOXES) {
        if (!FR_PUSH(NULL, w->blocks, (cpu_box_block){.next = -1})) return false;
        *(list->last < 0 ? &list->first : &w->blocks.items[list->last].next) = (int64_t)w->blocks.count - 1;
        list->last = (int64_t)w->blocks.count - 1;
    }
    cpu_box_block *block = &w->blocks.items[list->last];
    for (int axis = 0; axis < 2; axis++) {
        block->low[axis][block->count] = box->low[axis];
        block->high[axis][block->count] = box->high[axis];
    }
    block->area[block->count++] = box->area;
    return true;
}

// Keeps the box unless a kept one suppresses it. Returns false if there is no memory.
static bool consider(const cpu_select_kernels *kernels, const fr_suppression *s, workspace *w, const float *boxes,
                     int32_t index) {
    cpu_box box;
    if (read_box(boxes + 4 * (int64_t)index, s->centred, &box)) {
        const int first = strip_at(w, box.low[0]), last = strip_at(w, box.high[0]);
        for (int i = first; i <= last; i++) {
            if (kernels->overlaps(w->blocks.items, w->strips[i].first, &box, (float)s->most_overlap)) return true;
        }
        for (int i = first; i <= last; i++) {
            if (!add_to_strip(w, &w->strips[i], &box)) return false;
        }
    }
    return FR_PUSH(NULL, w->kept, index);
}

// ---- Tasks ----

// Sorts evenly spaced scores among those that pass the threshold, best first, and returns how many there are.
static int sample_scores(const suppression_job *job, const float *scores, uint64_t samples[2 * SAMPLES]) {
    int count = 0;
    for (int64_t i = 0; i < SAMPLES; i++) {
        const int64_t index = i * job->s.count / SAMPLES;
        const int32_t rank = cpu_score_rank(scores[index]);
        if (rank >= job->least_rank && rank <= cpu_score_rank(INFINITY)) samples[count++] = cpu_score_key(rank, index);
    }
    fr_cpu_sort_keys(samples, samples + SAMPLES, count);
    return count;
}

static bool select_boxes(const suppression_job *job, const cpu_select_kernels *kernels, workspace *w, int64_t task) {
    const fr_suppression *s = &job->s;
    const float *scores = s->scores + task * s->count, *boxes = s->boxes + task / s->classes * s->count * 4;
    const size_t full = w->kept.count + (size_t)s->most_boxes;
    uint64_t samples[2 * SAMPLES];
    int64_t edge = 1 + BAND_GROWTH * s->most_boxes * SAMPLES / s->count; // the sample at which the band ends
    const int sample_count =
        s->count > INT64_C(4) * SAMPLES && edge < SAMPLES / 2 ? sample_scores(job, scores, samples) : 0;
    w->strip_count = 0;
    for (int32_t high = cpu_score_rank(INFINITY); high >= job->least_rank && w->kept.count < full;
         edge *= BAND_GROWTH) {
        const int32_t low = edge < sample_count ? cpu_score_rank(scores[(uint32_t)samples[edge]]) : job->least_rank;
        const int64_t count = low <= high ? kernels->find_scores(scores, s->count, low, high, w->keys) : 0;
        if (!w->strip_count) lay_out_strips(w, s, boxes, count);
        fr_cpu_sort_keys(w->keys, w->keys + count, count);
        for (int64_t i = 0; i < count && w->kept.count < full; i++) {
            if (!consider(kernels, s, w, boxes, (int32_t)(uint32_t)w->keys[i])) return false;
        }
        high = low - 1;
    }
    return true;
}

static void run_tasks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const suppression_job *job = params;
    workspace *w = &job->workspaces[thread];
    if (!w->keys && !(w->keys = fr_alloc_aligned(2 * (size_t)job->s.count * sizeof *w->keys)))
        w->is_out_of_memory = true;
    for (int64_t task = begin; task < end && !w->is_out_of_memory; task++) {
        const size_t first = w->kept.count;
        w->is_out_of_memory = !select_boxes(job, context->target->isa.select, w, task);
        job->selections[task] = (selection){thread, first, w->kept.count};
    }
}

static fr_status write_selections(cpu_sizing *call, const suppression_job *job, int64_t tasks) {
    int64_t total = 0;
    for (int thread = 0; thread < call->context->threads; thread++) {
        FR_NEED(!job->workspaces[thread].is_out_of_memory);
        total += (int64_t)job->workspaces[thread].kept.count;
    }
    void *result;
    FR_TRY(fr_cpu_sized_output(call, 0, (fr_shape){2, {total, 3}}, &result));
    int64_t *next = result;
    for (int64_t task = 0; next && task < tasks; task++) {
        const selection chosen = job->selections[task];
        const int64_t image = task / job->s.classes, class_index = task % job->s.classes;
        for (size_t i = chosen.begin; i < chosen.end; i++) {
            *next++ = image;
            *next++ = class_index;
            *next++ = job->workspaces[chosen.thread].kept.items[i];
        }
    }
    return NULL;
}

static fr_status run(cpu_sizing *call) {
    suppression_job job;
    fr_suppression *s = &job.s;
    FR_TRY(fr_suppression_of(call->node, call->in, s));
    if (s->count > INT32_MAX) return fr_error(FERRULE_LIMIT_EXCEEDED, "it takes at most %d boxes", INT32_MAX);
    s->most_boxes = isnan(s->least_score) ? 0 : fr_clamp(s->most_boxes, 0, s->count);
    const int64_t tasks = s->most_boxes ? s->batch * s->classes : 0;
    job.least_rank =
        tasks && s->has_least_score ? cpu_score_rank((float)s->least_score) + 1 : cpu_score_rank(-INFINITY);
    const int threads = call->context->threads;
    FR_NEED(job.selections = fr_cpu_sized_temporary(call, tasks, sizeof *job.selections));
    FR_NEED(job.workspaces = fr_cpu_sized_temporary(call, threads, sizeof *job.workspaces));
    for (int i = 0; i < threads; i++) memset(&job.workspaces[i], 0, offsetof(workspace, strips));
    enum { BOX_COST = 16 }; // see fr_cpu_parallel
    fr_cpu_parallel(call->context, tasks, s->count + BOX_COST * s->most_boxes, run_tasks, &job);
    fr_status status = write_selections(call, &job, tasks);
    for (int i = 0; i < threads; i++) {
        fr_free(job.workspaces[i].keys);
        fr_free(job.workspaces[i].blocks.items);
        fr_free(job.workspaces[i].kept.items);
    }
    return status;
}

static fr_status convert(void *builder, const fr_node *node) {
    return fr_cpu_sizing_step(builder, node, "suppression", run);
}

CPU_CONVERTER(suppression, FR_OPS(NonMaxSuppression), FERRULE_BIT(FERRULE_FLOAT32), convert);
