// Nothing here sorts the vocabulary. One sweep finds the largest logit of each block, which settles a greedy choice and
// shows which blocks can hold the top k. A cut at k tokens or at a mass of p is then found by selection.
//
// The draw walks the tokens that are left in the order of their numbers, and not of their probabilities. So logits that
// differ by rounding, as those of a batch and of a single row may, nearly always give the same token.
#include "generate/sampling.h"

#include <inttypes.h>
#include <math.h>
#include <sys/random.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "base/recycler.h"

#define BLOCK 128
#define LANES 4

typedef float floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t ints __attribute__((vector_size(LANES * sizeof(float))));

typedef struct candidate {
    float logit, weight;
    int32_t token;
} candidate;

// The arrays have room for the whole vocabulary.
typedef struct draw {
    const float *logits;
    int64_t count, block_count;
    float *block_tops, top;
    float *weights;
    candidate *kept, *spare;
    int64_t kept_count;
} draw;

fr_status fr_sampling_check(const ferrule_sampling *given) {
    if (!given) return NULL;
    if (given->size < sizeof *given)
        return fr_error(FERRULE_INVALID_ARGUMENT, "set the member 'size' of a ferrule_sampling to the struct's size");
    if (!(given->temperature >= 0 && isfinite(given->temperature)))
        return fr_error(FERRULE_INVALID_ARGUMENT, "temperature is %g, but must be 0 or more", given->temperature);
    if (given->top_k < 0)
        return fr_error(FERRULE_INVALID_ARGUMENT, "top_k is %" PRId64 ", but must be 0 or more", given->top_k);
    if (!(given->top_p >= 0 && given->top_p <= 1))
        return fr_error(FERRULE_INVALID_ARGUMENT, "top_p is %g, but must be from 0 to 1", given->top_p);
    if (!(given->repetition_penalty >= 0 && isfinite(given->repetition_penalty))) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "repetition_penalty is %g, but must be positive",
                        given->repetition_penalty);
    }
    return NULL;
}

// ---- Sweeps over the vocabulary ----

static floats load(const float *from) {
    floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

// Written by the lane, since that is the form from which compilers make one instruction.
static floats larger(floats a, floats b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = a[lane] > b[lane] ? a[lane] : b[lane];
    return a;
}

// Returns NaN if the block has one.
static float top_of_block(const float *logits, int64_t count) {
    float top = -INFINITY;
    if (count == BLOCK) {
        // The sum is a quick way to see that nothing is NaN. Infinities of both signs give a false alarm.
        floats tops = load(logits), sum = {0};
        for (const float *at = logits; at < logits + BLOCK; at += 4 * LANES) {
            floats a = load(at), b = load(at + LANES), c = load(at + 2 * LANES), d = load(at + 3 * LANES);
            tops = larger(tops, larger(larger(a, b), larger(c, d)));
            sum += (a + b) + (c + d);
        }
        for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
        if (!isnan(sum[0] + sum[1] + sum[2] + sum[3])) return top;
    }
    for (int64_t i = 0; i < count; i++) {
        if (logits[i] > top || isnan(logits[i])) top = logits[i];
    }
    return top;
}

// Sets `top`, and `block_tops` if there is room for them. Gives the first token that has the largest logit.
static fr_status find_top(draw *work, int64_t *token) {
    work->top = -INFINITY;
    *token = 0;
    for (int64_t first = 0; first < work->count; first += BLOCK) {
        float top = top_of_block(work->logits + first, fr_min(BLOCK, work->count - first));
        if (isnan(top))
            return fr_error(FERRULE_INVALID_MODEL, "the model's logits have a NaN, so no token is likeliest");
        if (work->block_tops) work->block_tops[first / BLOCK] = top;
        if (top > work->top) work->top = top, *token = first;
    }
    while (work->logits[*token] != work->top) ++*token;
    return NULL;
}

// Two to the power of x, which is at most 0, to within 3e-7. Below 2^-125 it gives 0.
static floats power_of_two(floats x) {
    ints matters = x > -125.0f;
    x = (floats)((ints)x & matters);
    ints whole = __builtin_convertvector(x - 0.5f, ints); // truncation rounds up here, so this is the nearest
    floats y = (x - __builtin_convertvector(whole, floats)) * (float)M_LN2;
    floats series = 1.0f + y * (1.0f + y * (1 / 2.0f + y * (1 / 6.0f + y * (1 / 24.0f + y * (1 / 120.0f + y / 720)))));
    return (floats)(((ints)series + whole * (1 << 23)) & matters);
}

// Sets each token's weight, which is its probability times some factor, and returns their sum.
static double weigh_all(const draw *work, float scale) {
    double total = 0;
    int64_t at = 0;
    for (; at + BLOCK <= work->count; at += BLOCK) {
        floats sum = {0};
        for (int64_t i = at; i < at + BLOCK; i += LANES) {
            floats weights = power_of_two((load(work->logits + i) - work->top) * scale);
            memcpy(work->weights + i, &weights, sizeof weights);
            sum += weights;
        }
        total += sum[0] + sum[1] + sum[2] + sum[3];
    }
    for (; at < work->count; at++) total += work->weights[at] = exp2f((work->logits[at] - work->top) * scale);
    return total;
}

// ---- Cuts ----

static bool comes_before(candidate a, candidate b) {
    return (a.logit > b.logit) | ((a.logit == b.logit) & (a.token < b.token));
}

static void swap(candidate *a, candidate *b) {
    candidate held = *a;
    *a = *b;
    *b = held;
}

// Taking the likeliest first, finds the candidate with which the weights reach `target`, or the last if they never do.
// This is quickselect, so it reorders the candidates.
static candidate find_cut(candidate *items, int64_t count, double target) {
    for (uint64_t dice = 0; count > 1;) {
        dice = dice * 6364136223846793005u + 1442695040888963407u;
        swap(&items[(dice >> 32) % (uint64_t)count], &items[count - 1]);
        candidate pivot = items[count - 1];
        int64_t before = 0;
        double weight = 0;
        for (int64_t i = 0; i < count - 1; i++) {
            bool is_before = comes_before(items[i], pivot); // a branch on it would be mispredicted half of the time
            weight += items[i].weight * (float)is_before;
            swap(&items[i], &items[before]);
            before += is_before;
        }
        if (before && weight >= target) {
            count = before;
        } else if (before == count - 1 || weight + pivot.weight >= target) {
            return pivot;
        } else {
            target -= weight + pivot.weight;
            items += before;
            count -= before + 1;
        }
    }
    return items[0];
}

// Keeps the likeliest candidates whose weights reach `target`, in the order that they have.
static void keep_likeliest(draw *work, double target) {
    memcpy(work->spare, work->kept, (size_t)work->kept_count * sizeof *work->kept);
    candidate last = find_cut(work->spare, work->kept_count, target);
    int64_t count = 0;
    for (int64_t i = 0; i < work->kept_count; i++) {
        work->kept[count] = work->kept[i];
        count += !comes_before(last, work->kept[i]);
    }
    work->kept_count = count;
}

// Returns the sum of the weights of the top k.
static double keep_top_k(draw *work, int64_t k, float scale) {
    // k blocks have a logit as large as the k-th of the blocks' tops, so no smaller one is among the top k.
    float least = -INFINITY;
    if (k <= work->block_count) {
        for (int32_t i = 0; i < work->block_count; i++) work->spare[i] = (candidate){work->block_tops[i], 1, i};
        least = find_cut(work->spare, work->block_count, (double)k).logit;
    }
    for (int64_t first = 0; first < work->count; first += BLOCK) {
        for (int64_t i = first; work->block_tops[first / BLOCK] >= least && i < fr_min(first + BLOCK, work->count);
             i++) {
            if (work->logits[i] >= least) work->kept[work->kept_count++] = (candidate){work->logits[i], 1, (int32_t)i};
        }
    }
    keep_likeliest(work, (double)k);
    double total = 0;
    for (int64_t i = 0; i < work->kept_count; i++)
        total += work->kept[i].weight = exp2f((work->kept[i].logit - work->top) * scale);
    return total;
}

// Returns the sum of all weights. The tokens that it leaves out have less than 1 - p of that between them.
static double keep_possible(draw *work, double p, float scale) {
    double total = weigh_all(work, scale);
    float least = (float)fmin((1 - p) * total / (double)work->count, 1) * 0.99f;
    for (int64_t i = 0; i < work->count; i++) {
        work->kept[work->kept_count] = (candidate){work->logits[i], work->weights[i], (int32_t)i};
        work->kept_count += work->weights[i] > least;
    }
    return total;
}

// ---- The draw ----

// A number in [0, 1).
static fr_status random_fraction(const ferrule_sampling *sampling, size_t position, double *fraction) {
    uint64_t bits = fr_key_int(fr_key_int((fr_key){0}, (int64_t)sampling->seed), (int64_t)position).low;
    if (!sampling->has_seed && getentropy(&bits, sizeof bits) != 0)
        return fr_context(fr_system_error(), "cannot get a random seed");
    *fraction = (double)(bits >> 11) * 0x1p-53;
    return NULL;
}

static int64_t pick(const draw *work, double fraction) {
    double total = 0, passed = 0;
    for (int64_t i = 0; i < work->kept_count; i++) total += work->kept[i].weight;
    int64_t at = 0;
    while (at < work->kept_count - 1 && (passed += work->kept[at].weight) <= fraction * total) at++;
    return work->kept[at].token;
}

static fr_status choose(draw *work, const ferrule_sampling *sampling, size_t position, int64_t *token) {
    FR_TRY(find_top(work, token));
    if (sampling->temperature == 0 || isinf(work->top)) return NULL;
    double fraction = 0, p = sampling->top_p > 0 ? sampling->top_p : 1;
    FR_TRY(random_fraction(sampling, position, &fraction));
    // Within these bounds, neither the top logit nor one of minus infinity gets a weight that is NaN.
    float scale = (float)fmin(fmax(M_LOG2E / sampling->temperature, 1e-37), 1e37);
    bool has_k = sampling->top_k > 0 && sampling->top_k < work->count;
    double total = has_k ? keep_top_k(work, sampling->top_k, scale) : keep_possible(work, p, scale);
    if (p < 1) keep_likeliest(work, p * total);
    *token = pick(work, fraction);
    return NULL;
}

fr_status fr_choose_token(const ferrule_sampling *sampling, const float *logits, size_t count, const int64_t *tokens,
                          size_t token_count, int64_t *token) {
    draw work = {logits, (int64_t)count, fr_ceil_div((int64_t)count, BLOCK)};
    double penalty = sampling ? sampling->repetition_penalty : 0;
    bool is_penalised = penalty != 0 && penalty != 1;
    if (!sampling || (sampling->temperature == 0 && !is_penalised)) return find_top(&work, token);

    size_t capacity;
    float *penalised = fr_recycler_take(count * (3 * sizeof(float) + 2 * sizeof(candidate)), &capacity);
    FR_NEED(penalised);
    work.weights = penalised + count;
    work.block_tops = work.weights + count;
    work.kept = (candidate *)(work.block_tops + count);
    work.spare = work.kept + count;
    if (is_penalised) {
        work.logits = memcpy(penalised, logits, count * sizeof *logits);
        for (const int64_t *seen = tokens; seen < tokens + token_count; seen++)
            penalised[*seen] = (float)(logits[*seen] > 0 ? logits[*seen] / penalty : logits[*seen] * penalty);
    }
    fr_status status = choose(&work, sampling, token_count, token);
    fr_recycler_give(penalised, capacity);
    return status;
}
