#include "cpu/kernels/top_k.h"

#include "base/numbers.h"
#include "cpu/kernels/reduce_parts.h"
#include "cpu/sort_keys.h"

#define BLOCK 2048
// A slice up to this length is sorted whole, and a list up to the other is sorted by ranks.
#define SHORT_SLICE 32
#define SHORT_LIST 192
// An array of keys has room for this many more, so that it can be read and written in whole vectors.
#define SLACK 16

// In what follows, `key` is the lane type of the keys. A list is one block, with room for 64-bit keys and then indices.
typedef struct list {
    char *keys;
    uint32_t *indices;
} list;

VEC_INLINE int64_t key_at(ferrule_dtype key, const char *keys, int64_t i) {
    return key == FERRULE_INT64 ? ((const int64_t *)keys)[i] : ((const int32_t *)keys)[i];
}

VEC_INLINE void put(ferrule_dtype key, list to, int64_t place, int64_t value, int64_t index) {
    if (key == FERRULE_INT64)
        ((int64_t *)to.keys)[place] = value;
    else
        ((int32_t *)to.keys)[place] = (int32_t)value;
    to.indices[place] = (uint32_t)index;
}

VEC_INLINE int64_t greatest_key(ferrule_dtype key) {
    return key == FERRULE_INT64 ? INT64_MAX : INT32_MAX;
}

// ---- Keys ----

VEC_INLINE vec keys_of(ferrule_dtype type, vec x, vec flip) {
    if (!tvec_is_float(type)) return tvec_xor(x, flip);
    // A float's magnitude orders as an integer does. Negating it for a negative number also makes -0 equal to 0.
    const ferrule_dtype key = tvec_integer_type(type);
    const vec negative = tvec_greater(key, vec_zero(), x);
    const vec ordered = tvec_subtract(key, tvec_xor(tvec_abs(type, x), negative), negative);
    return tvec_xor(tvec_select(tvec_equal(type, x, x), ordered, tvec_not(tvec_sign_bits(key))), flip);
}

// The rest of the last vector gets the least key.
VEC_INLINE void make_keys_as(ferrule_dtype type, const cpu_top_k *slices, const char *x, int64_t count, char *keys) {
    if (tvec_size(type) < 4) {
        const int32_t kept = slices->dtype == type ? -1 : (1 << 8 * tvec_size(type)) - 1, flip = -!slices->largest;
        tvec_store(keys + (count - 1) / VEC_LANES * TVEC_BYTES, tvec_sign_bits(FERRULE_INT32));
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            ((int32_t *)keys)[i] =
                ((type == FERRULE_INT8 ? ((const int8_t *)x)[i] : ((const int16_t *)x)[i]) & kept) ^ flip;
        return;
    }
    const ferrule_dtype key = tvec_integer_type(type);
    const vec flip = tvec_order_flip(key, tvec_is_float(type) ? key : slices->dtype, !slices->largest);
    for (; count >= tvec_lanes(type); count -= tvec_lanes(type), x += TVEC_BYTES, keys += TVEC_BYTES)
        tvec_store(keys, keys_of(type, tvec_load(x), flip));
    if (count == 0) return;
    const vec last = keys_of(type, tvec_load_upto(type, x, count), flip);
    tvec_store(keys, tvec_select(tvec_first_lanes(key, count), last, tvec_sign_bits(key)));
}

static void make_keys(const cpu_top_k *slices, const char *x, int64_t count,
                      char *keys){TVEC_DISPATCH(slices->dtype, make_keys_as, slices, x, count, keys)}

// ---- Sorting, with the greatest key first and equal keys in their order ----

VEC_INLINE void sort_by_ranks(ferrule_dtype key, list from, list to, int64_t count) {
    const int64_t size = tvec_size(key), lanes = tvec_lanes(key);
    for (int64_t first = 0; first < count; first += lanes) {
        // A mask is -1. An earlier key goes ahead unless it is less, and a later one if it is greater.
        const vec own = tvec_load(from.keys + first * size);
        const int64_t end = fr_min(count, first + lanes);
        vec ranks = tvec_of_bits(key, (uint64_t)first);
        for (int64_t j = 0; j < first; j++)
            ranks = tvec_add(key, ranks, tvec_greater(key, own, tvec_broadcast(key, from.keys + j * size)));
        for (int64_t j = first; j < count; j++)
            ranks = tvec_subtract(key, ranks, tvec_greater(key, tvec_broadcast(key, from.keys + j * size), own));
        for (int64_t j = first; j < end - 1; j++) {
            const vec equals = tvec_equal(key, tvec_broadcast(key, from.keys + j * size), own);
            ranks = tvec_subtract(key, ranks, tvec_and(equals, tvec_not(tvec_first_lanes(key, j - first + 1))));
        }
        union {
            vec all;
            int32_t narrow[VEC_LANES];
            int64_t wide[VEC_LANES / 2];
        } places = {ranks};
        for (int64_t i = first; i < end; i++)
            put(key, to, size == 8 ? places.wide[i - first] : places.narrow[i - first], key_at(key, from.keys, i),
                from.indices[i]);
    }
}

VEC_INLINE void swap_lists(list *lists) {
    const list first = lists[0];
    lists[0] = lists[1];
    lists[1] = first;
}

// Flipping all bits but the sign gives unsigned keys that are less for a better element. A key of 32 bits has its index
// in the lower half, which orders equal keys.
VEC_INLINE void sort_by_radix(ferrule_dtype key, list *lists, int64_t count) {
    const list from = lists[0], to = lists[1];
    uint64_t *flipped = (uint64_t *)to.keys, *room = (uint64_t *)from.keys;
    if (key == FERRULE_INT32) {
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            flipped[i] = (uint64_t)(uint32_t)(key_at(key, from.keys, i) ^ INT32_MAX) << 32 | from.indices[i];
        fr_cpu_sort_keys(flipped, room, count);
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            put(key, from, i, (int32_t)(flipped[i] >> 32) ^ INT32_MAX, (uint32_t)flipped[i]);
        return;
    }
    for (int64_t i = 0; i < count; i++) flipped[i] = (uint64_t)(key_at(key, from.keys, i) ^ INT64_MAX);
    memcpy(to.indices, from.indices, (size_t)count * sizeof *to.indices);
    fr_cpu_sort_tagged_keys(flipped, to.indices, room, count);
    for (int64_t i = 0; i < count; i++) put(key, from, i, (int64_t)flipped[i] ^ INT64_MAX, to.indices[i]);
}

VEC_INLINE void sort_as(ferrule_dtype key, list *lists, int64_t count) {
    if (count > SHORT_LIST) {
        sort_by_radix(key, lists, count);
        return;
    }
    sort_by_ranks(key, lists[0], lists[1], count);
    swap_lists(lists);
}

// The items are in the first of two lists, before and after. The other is scratch memory.
static __attribute__((noinline)) void sort(ferrule_dtype key, list *lists, int64_t count) {
    if (key == FERRULE_INT64)
        sort_as(FERRULE_INT64, lists, count);
    else
        sort_as(FERRULE_INT32, lists, count);
}

// ---- Selecting ----

static bool sorts_whole(int64_t length, int64_t k) {
    return length <= SHORT_SLICE || length < 4 * k;
}

// The candidates that a list has room for, apart from its slack.
static int64_t room_for(int64_t length, int64_t k) {
    return fr_round_up(sorts_whole(length, k) ? length : 2 * k + SHORT_SLICE, SLACK);
}

typedef struct workspace {
    list candidates[2], maxima[2];
    char *block;
} workspace;

// A key that at least k keys of the block reach. Group g has the keys whose index is g modulo the number of groups.
VEC_INLINE int64_t bound_in_block(ferrule_dtype key, workspace *work, int64_t count, int64_t k) {
    const int64_t size = tvec_size(key), groups = (2 * k + VEC_LANES - 1) & -VEC_LANES;
    if (2 * groups > count) return -greatest_key(key) - 1;
    for (int64_t first = 0; first < groups; first += tvec_lanes(key)) {
        vec most = tvec_sign_bits(key);
        for (int64_t i = first; i < count; i += groups) most = tvec_max(key, most, tvec_load(work->block + i * size));
        tvec_store(work->maxima[0].keys + first * size, most);
    }
    sort(key, work->maxima, groups);
    return key_at(key, work->maxima[0].keys, k - 1);
}

// Leaves the k best at the start of the first list of candidates.
VEC_INLINE void select_long(ferrule_dtype key, const cpu_top_k *slices, const char *x, int64_t size, workspace *work) {
    const int64_t k = slices->k, room = room_for(slices->length, k), lanes = tvec_lanes(key);
    int64_t count = 0, least = -greatest_key(key) - 1, added = k;
    for (int64_t start = 0; start < slices->length; start += BLOCK) {
        const int64_t keys = fr_min(BLOCK, slices->length - start);
        const char *block = work->block;
        make_keys(slices, x + start * size, keys, work->block);
        // Where values keep rising, the bound from earlier blocks would let all of them in.
        if (added >= k) least = fr_max(least, bound_in_block(key, work, keys, k));
        added = 0;
        vec bound = tvec_of_bits(key, (uint64_t)least);
        for (int64_t i = 0; i < keys; i += lanes) {
            uint64_t bits = tvec_mask_bits(key, tvec_at_most(key, bound, tvec_load(block + i * tvec_size(key))));
            if (__builtin_expect(!bits, 1)) continue;
            for (; bits; bits &= bits - 1, added++) {
                const int64_t at = i + __builtin_ctzll(bits) / tvec_size(key);
                if (at < keys) put(key, work->candidates[0], count++, key_at(key, block, at), start + at);
            }
            if (count < room) continue;
            sort(key, work->candidates, count);
            count = k;
            least = key_at(key, work->candidates[0].keys, k - 1);
            if (least == greatest_key(key)) return;
            bound = tvec_of_bits(key, (uint64_t)++least);
        }
    }
    sort(key, work->candidates, count);
}

VEC_INLINE bool is_nan(ferrule_dtype dtype, const void *element) {
    return dtype == FERRULE_FLOAT32 ? isnan(*(const float *)element)
                                    : dtype == FERRULE_FLOAT64 && isnan(*(const double *)element);
}

VEC_INLINE void select_as(ferrule_dtype type, const cpu_top_k *given, workspace *work) {
    const cpu_top_k slices = *given;
    const int64_t size = tvec_size(type);
    const ferrule_dtype key = size == 8 ? FERRULE_INT64 : FERRULE_INT32;
    const bool has_extremes = slices.k == 1 && (slices.count == 1 || slices.result_stride == 1);
    if (has_extremes)
        fr_cpu_arg_extreme(&(cpu_reduced_slices){slices.largest ? CPU_MAX : CPU_MIN, slices.dtype, slices.source,
                                                 slices.count, slices.length, slices.source_stride},
                           false, slices.indices);
    for (int64_t slice = 0; slice < slices.count; slice++) {
        const char *x = (const char *)slices.source + slice * slices.source_stride * size;
        // ArgMin prefers a NaN, which is the worst here.
        if (has_extremes && (slices.largest || !is_nan(slices.dtype, x + slices.indices[slice] * size))) {
            memcpy((char *)slices.values + slice * size, x + slices.indices[slice] * size, (size_t)size);
            continue;
        }
        if (sorts_whole(slices.length, slices.k)) {
            make_keys(given, x, slices.length, work->candidates[0].keys);
            static const int32_t counting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
            for (int64_t i = 0; i < slices.length; i += VEC_LANES)
                tvec_store(work->candidates[0].indices + i, (vec)((tvec_u32)tvec_load(counting) + (uint32_t)i));
            sort(key, work->candidates, slices.length);
        } else {
            select_long(key, given, x, size, work);
        }
        const uint32_t *best = work->candidates[0].indices;
        for (int64_t i = 0, to = slice * slices.result_stride; i < slices.k; i++, to++) {
            slices.indices[to] = best[i];
            memcpy((char *)slices.values + to * size, x + best[i] * size, (size_t)size);
        }
    }
}

#define ITEM_BYTES (int64_t)(sizeof(int64_t) + sizeof(uint32_t))

static int64_t scratch_bytes(int64_t length, int64_t k) {
    return 2 * (room_for(length, k) + SLACK + BLOCK / 2) * ITEM_BYTES + BLOCK * (int64_t)sizeof(int64_t);
}

static void select_slices(const cpu_top_k *slices, void *scratch) {
    workspace work = {.block = scratch};
    char *next = work.block + BLOCK * sizeof(int64_t);
    for (int i = 0; i < 4; i++) {
        const int64_t room = i < 2 ? room_for(slices->length, slices->k) + SLACK : BLOCK / 2;
        (i < 2 ? work.candidates : work.maxima)[i % 2] = (list){next, (uint32_t *)(next + room * sizeof(int64_t))};
        next += room * ITEM_BYTES;
    }
    switch (ferrule_dtype_size(slices->dtype)) {
    case 8: select_as(FERRULE_INT64, slices, &work); break;
    case 4: select_as(FERRULE_INT32, slices, &work); break;
    case 2: select_as(FERRULE_INT16, slices, &work); break;
    default: select_as(FERRULE_INT8, slices, &work); break;
    }
}

const cpu_top_k_kernels CPU_KERNELS(top_k) = {scratch_bytes, select_slices};
