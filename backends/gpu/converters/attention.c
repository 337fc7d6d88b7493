// Attention in one kernel: softmax(adjust(Q * K')) * V, where the adjustment is any formula. Scores never reach memory.
#include "gpu/converters/gemm.h"

#define KEYS_PER_THREAD 4

// This is flash attention with an online softmax. A group takes QUERIES queries and BLOCK columns of the result, and
// goes through the keys BLOCK at a time. It keeps each query's greatest score so far, and scales its sums down whenever
// that rises. Each block of keys takes two GEMMs, which use the same two arrays of shared memory:
//
//                 near[QUERIES][BLOCK]         far[BLOCK][BLOCK]         in each thread's registers
//     first       queries[query][depth]    x   keys[depth][key]      ->  scores[TALL][WIDE]
//     second      weights[query][key]      x   values[key][column]   ->  sums[TALL][WIDE]
//
// A thread's TALL queries are adjacent, and its WIDE keys or columns are ACROSS apart. The ACROSS threads that share a
// query exchange their maxima and totals through `partial`.
static const char attention_code[] = GPU_CODE(
    SHARED float near[QUERIES][BLOCK + 1];
    SHARED float far[BLOCK][BLOCK + 1];
    SHARED float partial[QUERIES][ACROSS];
    int b = GROUP_INDEX;
    const int first_query = take(&b, tiles_down) * QUERIES, first_column = take(&b, tiles_across) * BLOCK;
    const int across = THREAD % ACROSS, top = THREAD / ACROSS * TALL;
    float greatest[TALL];
    float totals[TALL];
    float sums[TALL * WIDE];
    float scores[TALL * WIDE];
    UNROLL for (int u = 0; u < TALL; u++) {
        greatest[u] = -ENDLESS;
        totals[u] = 0;
    }
    UNROLL for (int s = 0; s < TALL * WIDE; s++) sums[s] = 0;
    for (int first_key = 0; first_key < key_count; first_key += BLOCK) {
        UNROLL for (int s = 0; s < TALL * WIDE; s++) scores[s] = 0;
        for (int slab = 0; slab < depth; slab += BLOCK) {
            UNROLL_ON_CUDA for (int n = 0; n < QUERIES * BLOCK / GROUP; n++) {
                const int r = (n * GROUP + THREAD) / BLOCK, d = THREAD % BLOCK;
                near[r][d] = first_query + r < rows && slab + d < depth ? query(b, first_query + r, slab + d) : 0.0f;
            }
            UNROLL_ON_CUDA for (int n = 0; n < BLOCK * BLOCK / GROUP; n++) {
                const int slow = (n * GROUP + THREAD) / BLOCK, fast = THREAD % BLOCK;
                const int k = KEYS_ADJOIN ? fast : slow, d = KEYS_ADJOIN ? slow : fast;
                far[d][k] = first_key + k < key_count && slab + d < depth ? key(b, slab + d, first_key + k) : 0.0f;
            }
            BARRIER;
            UNROLL_SOME for (int d = 0; d < min(BLOCK, depth - slab); d++) {
                UNROLL for (int s = 0; s < TALL * WIDE; s++)
                    scores[s] = multiply_add(near[top + s / WIDE][d], far[d][s % WIDE * ACROSS + across], scores[s]);
            }
            BARRIER;
        }
        UNROLL_ON_CUDA for (int n = 0; n < BLOCK * BLOCK / GROUP; n++) {
            const int k = (n * GROUP + THREAD) / BLOCK, c = THREAD % BLOCK;
            far[k][c] = first_key + k < key_count && first_column + c < columns
                ? value(b, first_key + k, first_column + c) : 0.0f;
        }
        UNROLL for (int u = 0; u < TALL; u++) {
            float most = -ENDLESS;
            UNROLL for (int v = 0; v < WIDE; v++) {
                const int r = first_query + top + u, k = first_key + v * ACROSS + across;
                own = score_scale(0) * scores[u * WIDE + v];
                scores[u * WIDE + v] = r < rows && k < key_count ? adjusted((b * rows + r) * key_count + k) : -ENDLESS;
                most = fmax(most, scores[u * WIDE + v]);
            }
            partial[top + u][across] = most;
        }
        BARRIER;
        UNROLL for (int u = 0; u < TALL; u++) {
            float most = greatest[u];
            for (int other = 0; other < ACROSS; other++) most = fmax(most, partial[top + u][other]);
            const float shift = most > -ENDLESS ? most : 0.0f, decay = exp(greatest[u] - shift);
            greatest[u] = most;
            totals[u] *= decay;
            UNROLL for (int v = 0; v < WIDE; v++) {
                const float weight = exp(scores[u * WIDE + v] - shift);
                near[top + u][v * ACROSS + across] = weight;
                totals[u] += weight;
                sums[u * WIDE + v] *= decay;
            }
        }
        BARRIER;
        UNROLL_SOME for (int k = 0; k < min(BLOCK, key_count - first_key); k++) {
            UNROLL for (int s = 0; s < TALL * WIDE; s++)
                sums[s] = multiply_add(near[top + s / WIDE][k], far[k][s % WIDE * ACROSS + across], sums[s]);
        }
        BARRIER;
    }
    UNROLL for (int u = 0; u < TALL; u++) partial[top + u][across] = totals[u];
    BARRIER;
    UNROLL for (int u = 0; u < TALL; u++) {
        float total = 0;
        for (int other = 0; other < ACROSS; other++) total += partial[top + u][other];
        UNROLL for (int v = 0; v < WIDE; v++) {
            const int r = first_query + top + u, c = first_column + v * ACROSS + across;
            own = guards_nan && !(total > 0) ? 0.0f : sums[u * WIDE + v] / total;
            if (r < rows && c < columns) store((b * rows + r) * columns + c);
        }
    });

gpu_expression *fr_gpu_attention(gpu_expression *weights, const gpu_matrices *second) {
    gpu_lowering *lowering = weights->lowering;
    if (lowering->status) return NULL;
    bool guards_nan = weights->role == GPU_ROLE_NAN_GUARD;
    const gpu_expression *softmax = guards_nan ? fr_gpu_operand_at(weights, 2) : weights;
    if (softmax->role != GPU_ROLE_SOFTMAX || softmax->number != (double)second->depth) return NULL;
    const gpu_expression *scores = fr_gpu_anchor_of(softmax->pending);
    const gpu_matrices *first = scores ? scores->matrices : NULL;
    if (!first || first->batch != second->batch || first->rows != second->rows || first->columns != second->depth)
        return NULL;

    gpu_grid grid = fr_gpu_grid(lowering);
    int64_t tiles_across = fr_ceil_div(second->columns, grid.across * KEYS_PER_THREAD);
    int64_t stacks = second->batch * tiles_across;
    int tall = fr_gpu_groups_fill(lowering, stacks * fr_ceil_div(second->rows, 2 * grid.down)) ? 2 : 1;
    int64_t tiles_down = fr_ceil_div(second->rows, tall * grid.down);
    gpu_expression *y =
        fr_gpu_anchor(lowering, "attention", FERRULE_FLOAT32, second->batch * second->rows * second->columns,
                      stacks * tiles_down, attention_code);
    y->flops = 2 * (double)y->count * (double)second->depth;
    fr_gpu_define_grid(y);
    fr_gpu_define_int(y, "TALL", tall);
    fr_gpu_define_int(y, "WIDE", KEYS_PER_THREAD);
    fr_gpu_define_int(y, "KEYS_ADJOIN", first->right.rows_are_contiguous);
    fr_gpu_define(y, "QUERIES", "(DOWN * TALL)");
    fr_gpu_define(y, "BLOCK", "(ACROSS * WIDE)");
    fr_gpu_divisor(y, "tiles_down", tiles_down);
    fr_gpu_divisor(y, "tiles_across", tiles_across);
    fr_gpu_int(y, "rows", second->rows);
    fr_gpu_int(y, "columns", second->columns);
    fr_gpu_int(y, "key_count", second->depth);
    fr_gpu_int(y, "depth", first->depth);
    fr_gpu_int(y, "guards_nan", guards_nan);
    fr_gpu_operand(y, "score_scale", fr_gpu_number(y, first->alpha));
    fr_gpu_operand(y, "query", first->left.elements);
    fr_gpu_operand(y, "key", first->right.elements);
    fr_gpu_operand(y, "value", second->right.elements);
    fr_gpu_operand(y, "adjusted", softmax->pending); // its anchor, the first GEMM, is `own`
    return y;
}
