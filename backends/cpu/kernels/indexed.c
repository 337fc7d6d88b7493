#include "cpu/kernels/indexed.h"

#include "cpu/kernels/element_types.h"
#include "cpu/vector/vector.h"

// ---- Offsets ----

// A shorter row is not worth a vector loop.
#define LONG_ROW 16

VEC_INLINE int64_t index_at(const void *indices, bool is_wide, int64_t at) {
    return is_wide ? ((const int64_t *)indices)[at] : ((const int32_t *)indices)[at];
}

// The sign bit is set unless the index is from 0 to `size` - 1.
VEC_INLINE uint64_t outside(uint64_t index, int64_t size) {
    return index | ((uint64_t)size - 1 - index);
}

// Whether contiguous indices are in range, with none counting from the end.
VEC_INLINE bool are_plain(const void *indices, bool is_wide, int64_t count, int64_t size) {
    uint64_t flags = 0;
#pragma omp simd reduction(| : flags)
    for (int64_t i = 0; i < count; i++) flags |= outside((uint64_t)index_at(indices, is_wide, i), size);
    return !(flags >> 63);
}

// Unsigned arithmetic lets a bad index wrap harmlessly, until the row has been checked.
VEC_INLINE bool resolve_row(cpu_index_tile tile, bool is_wide, bool accumulates, int64_t first, int64_t step,
                            int64_t base, int64_t *offsets) {
    uint64_t flags = 0;
    if (step == 1 && tile.columns >= LONG_ROW) {
#pragma omp simd reduction(| : flags)
        for (int64_t i = 0; i < tile.columns; i++) {
            const int64_t given = index_at(tile.indices, is_wide, first + i);
            const uint64_t index = (uint64_t)(given + (given < 0 ? tile.size : 0));
            flags |= outside(index, tile.size);
            offsets[i] = (int64_t)((uint64_t)(accumulates ? offsets[i] : base + i * tile.base_column) +
                                   index * (uint64_t)tile.stride);
        }
        return !(flags >> 63);
    }
    for (int64_t i = 0; i < tile.columns; i++) {
        int64_t index = index_at(tile.indices, is_wide, first + i * step);
        index += (index >> 63) & tile.size;
        if ((uint64_t)index >= (uint64_t)tile.size) return false;
        offsets[i] = (accumulates ? offsets[i] : base + i * tile.base_column) + index * tile.stride;
    }
    return true;
}

VEC_INLINE bool resolve_rows(cpu_index_tile tile, bool is_wide, bool accumulates, int64_t *offsets) {
    for (int64_t row = 0; row < tile.rows; row++) {
        if (!resolve_row(tile, is_wide, accumulates, row * tile.index_row, tile.index_column,
                         tile.base + row * tile.base_row, offsets + row * tile.columns))
            return false;
    }
    return true;
}

static int64_t first_bad_index(const cpu_index_tile *tile) {
    for (int64_t i = 0;; i++) {
        int64_t at = i / tile->columns * tile->index_row + i % tile->columns * tile->index_column;
        int64_t index = index_at(tile->indices, tile->is_wide, at);
        if (index < -tile->size || index >= tile->size || i + 1 == tile->rows * tile->columns) return index;
    }
}

static const int64_t *resolve(const cpu_index_tile *tile, int64_t *room, int64_t *bad) {
    if (tile->is_wide && !tile->accumulates && tile->rows == 1 && tile->index_column == 1 && tile->stride == 1 &&
        !tile->base && !tile->base_column && are_plain(tile->indices, true, tile->columns, tile->size))
        return tile->indices;
    bool is_good;
    if (tile->accumulates)
        is_good = tile->is_wide ? resolve_rows(*tile, true, true, room) : resolve_rows(*tile, false, true, room);
    else
        is_good = tile->is_wide ? resolve_rows(*tile, true, false, room) : resolve_rows(*tile, false, false, room);
    if (is_good) return room;
    *bad = first_bad_index(tile);
    return NULL;
}

// ---- Moving slices ----

// A slice moves as two pieces of `piece` bytes, one from each end, which overlap unless it has twice that many.
VEC_INLINE void move_slice(cpu_slices s, bool scatters, int64_t i, int64_t bytes, int64_t piece) {
    char *placed = s.data + s.offsets[i] * s.element_size, *listed = s.dense + i * bytes;
    char *to = scatters ? placed : listed, *from = scatters ? listed : placed;
    memcpy(to, from, (size_t)piece);
    if (bytes != piece) memcpy(to + bytes - piece, from + bytes - piece, (size_t)piece);
}

VEC_INLINE void move_ends(cpu_slices s, bool scatters, int64_t bytes, int64_t piece) {
    for (int64_t i = 0; i < s.count; i++) move_slice(s, scatters, i, bytes, piece);
}

// Where the offsets are the indices themselves, the next tile's are fetched meanwhile, for the pass that checks them.
VEC_INLINE void move_elements(cpu_slices s, bool scatters, int64_t size) {
    enum { LINE = 8 };
    const int64_t count = s.count, *end = s.offsets + count;
    s.element_size = size;
    for (; end - s.offsets >= LINE; s.offsets += LINE, s.dense += LINE * size) {
        vec_prefetch_l1((uintptr_t)s.offsets + (uintptr_t)count * sizeof *s.offsets);
        VEC_UNROLL for (int i = 0; i < LINE; i++) move_slice(s, scatters, i, size, size);
    }
    s.count = end - s.offsets;
    move_ends(s, scatters, size, size);
}

VEC_INLINE void move(cpu_slices s, bool scatters) {
    const int64_t bytes = s.length * s.element_size;
#define MOVE_ELEMENTS(size, T)                       \
    if (s.length == 1 && s.element_size == (size)) { \
        move_elements(s, scatters, size);            \
        return;                                      \
    }
    CPU_ELEMENT_SIZES(MOVE_ELEMENTS)
    if (bytes >= 4 && bytes <= 8) {
        move_ends(s, scatters, bytes, 4);
    } else if (bytes > 8 && bytes < 16) {
        move_ends(s, scatters, bytes, 8);
    } else if (bytes >= 16 && bytes <= 32) {
        move_ends(s, scatters, bytes, 16);
    } else {
        move_ends(s, scatters, bytes, bytes);
    }
}

static void gather(const cpu_slices *slices) {
    move(*slices, false);
}

static void scatter(const cpu_slices *slices) {
    move(*slices, true);
}

// ---- Reductions ----

// A NaN on either side wins a maximum or a minimum.
#define COMBINE_add(T, W, a, b) (T)((W)(a) + (W)(b))
#define COMBINE_mul(T, W, a, b) (T)((W)(a) * (W)(b))
#define COMBINE_max(T, W, a, b) (T)(CPU_IS_FLOAT(T) && isnan((b) + 0.0f) ? (b) : (b) > (a) ? (b) : (a))
#define COMBINE_min(T, W, a, b) (T)(CPU_IS_FLOAT(T) && isnan((b) + 0.0f) ? (b) : (b) < (a) ? (b) : (a))

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define DEFINE_REDUCTION(op, name, T, W)                                              \
    static void op##_##name(const cpu_slices *slices) {                               \
        const cpu_slices s = *slices;                                                 \
        const T *updates = (const T *)s.dense;                                        \
        for (int64_t i = 0; s.length == 1 && i < s.count; i++) {                      \
            T *place = (T *)s.data + s.offsets[i], old = *place, update = updates[i]; \
            *place = COMBINE_##op(T, W, old, update);                                 \
        }                                                                             \
        for (int64_t i = 0; s.length > 1 && i < s.count; i++, updates += s.length) {  \
            T *place = (T *)s.data + s.offsets[i];                                    \
            _Pragma("omp simd") for (int64_t j = 0; j < s.length; j++) {              \
                T old = place[j], update = updates[j];                                \
                place[j] = COMBINE_##op(T, W, old, update);                           \
            }                                                                         \
        }                                                                             \
    }
// NOLINTEND(bugprone-macro-parentheses)
#define DEFINE_REDUCTIONS(name, T, dtype, W, ...) \
    DEFINE_REDUCTION(add, name, T, W)             \
    DEFINE_REDUCTION(mul, name, T, W) DEFINE_REDUCTION(max, name, T, W) DEFINE_REDUCTION(min, name, T, W)
CPU_NUMBER_TYPES(DEFINE_REDUCTIONS)

static cpu_slices_fn *find_reduction(cpu_scatter_reduction reduction, ferrule_dtype dtype) {
#define REDUCTIONS_ENTRY(name, T, dtype, ...) [dtype] = {add_##name, mul_##name, max_##name, min_##name},
    static cpu_slices_fn *const reductions[][4] = {CPU_NUMBER_TYPES(REDUCTIONS_ENTRY)};
    return reductions[dtype][reduction];
}

const cpu_indexed_kernels CPU_KERNELS(indexed) = {resolve, gather, scatter, find_reduction};
