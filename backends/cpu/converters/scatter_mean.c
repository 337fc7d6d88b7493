#include "cpu/converters/scatter_mean.h"

#include "cpu/kernels/element_types.h"

__extension__ typedef __int128 wide_integer;

// A sum that is wide enough not to overflow. Views know it as complex128, which has the same size.
typedef union sum {
    double of_floats;
    long double of_doubles;
    wide_integer of_integers;
} sum;
_Static_assert(sizeof(sum) == 2 * sizeof(double), "a sum is viewed as complex128");

#define SUM_OF(T, s) _Generic((T)0, float : (s).of_floats, double : (s).of_doubles, default : (s).of_integers)

typedef struct mean_step {
    cpu_ref sums, counts, result;
    int64_t count;
    cpu_range_fn divide;
} mean_step;

// A mean counts the element's own value too. That of integers is rounded down.
// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define DEFINE_MEAN(name, T, ...)                                                                                      \
    static void add_##name(const cpu_slices *s) {                                                                      \
        for (int64_t i = 0; i < s->count; i++) {                                                                       \
            sum *sums = (sum *)s->data + s->offsets[i];                                                                \
            for (int64_t j = 0; j < s->length; j++) SUM_OF(T, sums[j]) += ((const T *)s->dense)[i * s->length + j];    \
        }                                                                                                              \
    }                                                                                                                  \
    static void divide_##name(const void *params, const cpu_context *context, int64_t begin, int64_t end,              \
                              int thread) {                                                                            \
        (void)thread;                                                                                                  \
        const mean_step *step = params;                                                                                \
        const sum *sums = cpu_at(context, step->sums);                                                                 \
        const int64_t *counts = cpu_at(context, step->counts);                                                         \
        T *result = cpu_at(context, step->result);                                                                     \
        for (int64_t i = begin; i < end; i++) {                                                                        \
            if (!counts[i]) continue;                                                                                  \
            const __typeof__(SUM_OF(T, *sums)) total = SUM_OF(T, sums[i]) + result[i], mean = total / (counts[i] + 1); \
            result[i] = (T)(mean - (!CPU_IS_FLOAT(T) && mean * (counts[i] + 1) > total));                              \
        }                                                                                                              \
    }
// NOLINTEND(bugprone-macro-parentheses)
CPU_NUMBER_TYPES(DEFINE_MEAN)

#define MEAN_ENTRY(name, T, dtype, ...) [dtype] = {add_##name, divide_##name},
static const struct {
    cpu_slices_fn *add;
    cpu_range_fn divide;
} kernels[FR_DTYPE_COUNT] = {CPU_NUMBER_TYPES(MEAN_ENTRY)};

cpu_slices_fn *fr_cpu_sum_kernel(ferrule_dtype dtype) {
    return kernels[dtype].add;
}

static void count_updates(const cpu_slices *s) {
    for (int64_t i = 0; i < s->count; i++) {
        for (int64_t j = 0; j < s->length; j++) ((int64_t *)s->data)[s->offsets[i] + j]++;
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const mean_step *step = params;
    enum { DIVISION_COST = 16 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, step->count, DIVISION_COST, step->divide, step);
    return NULL;
}

// Gives `like` a new buffer of zeros with another type, and scatters into that.
static fr_status scatter_into_zeros(cpu_lowering *lowering, const fr_node *node, ferrule_dtype dtype,
                                    const fr_view *updates, const cpu_indexing *how, fr_view *like) {
    static const sum zero = {.of_integers = 0};
    const fr_order order = fr_view_order(like);
    const fr_shape shape = like->shape;
    fr_view zeros;
    FR_TRY(fr_cpu_constant_view(lowering, &(fr_tensor){.dtype = dtype, .data = (void *)&zero}, &zeros));
    zeros = fr_view_broadcast(&zeros, &shape);
    FR_TRY(fr_cpu_new_view(lowering, dtype, &shape, &order, like));
    FR_TRY(fr_cpu_copy(lowering, node, &zeros, like));
    return fr_cpu_indexed_step(lowering, node, like, updates, how);
}

fr_status fr_cpu_scatter_mean(cpu_lowering *lowering, const fr_node *node, const fr_view *result,
                              const fr_view *updates, const cpu_indexing *how) {
    fr_view sums = *result, counts = *result;
    cpu_indexing counting = *how;
    counting.scatter = count_updates;
    FR_TRY(scatter_into_zeros(lowering, node, FERRULE_COMPLEX128, updates, how, &sums));
    FR_TRY(scatter_into_zeros(lowering, node, FERRULE_INT64, updates, &counting, &counts));
    mean_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "scatter", run, sizeof *step});
    FR_NEED(step);
    *step = (mean_step){fr_cpu_use(lowering, &sums), fr_cpu_use(lowering, &counts), fr_cpu_use(lowering, result),
                        fr_shape_count(&result->shape), kernels[result->dtype].divide};
    return NULL;
}
