#include "cpu/kernels/short_slices.h"

#include "cpu/kernels/element_types.h"

// With a constant length and no gaps, the compiler moves whole vectors and permutes them. The elements are only copied,
// so they may be of any type of their size.
// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define DEFINE_MOVES(size, T)                                                                                     \
    typedef T __attribute__((may_alias)) element_##size;                                                          \
    VEC_INLINE void move_dense_##size(element_##size *apart, element_##size *group, int64_t count, int length,    \
                                      bool inwards) {                                                             \
        _Pragma("omp simd") for (int64_t i = 0; i < count; i++) {                                                 \
            VEC_FOR (j, 4, length) {                                                                              \
                if (inwards)                                                                                      \
                    group[j * CPU_GROUP_SLICES + i] = apart[i * length + j];                                      \
                else                                                                                              \
                    apart[i * length + j] = group[j * CPU_GROUP_SLICES + i];                                      \
            }                                                                                                     \
        }                                                                                                         \
    }                                                                                                             \
    VEC_INLINE void move_##size(cpu_short_slices s, element_##size *apart, element_##size *group, bool inwards) { \
        switch (s.stride == s.length && s.count == CPU_GROUP_SLICES ? s.length : 0) {                             \
        case 2: move_dense_##size(apart, group, CPU_GROUP_SLICES, 2, inwards); return;                            \
        case 3: move_dense_##size(apart, group, CPU_GROUP_SLICES, 3, inwards); return;                            \
        case 4: move_dense_##size(apart, group, CPU_GROUP_SLICES, 4, inwards); return;                            \
        default: break;                                                                                           \
        }                                                                                                         \
        for (int64_t j = 0; j < s.length; j++, apart++, group += CPU_GROUP_SLICES) {                              \
            _Pragma("GCC unroll 4") for (int64_t i = 0; i < s.count; i++) {                                       \
                if (inwards)                                                                                      \
                    group[i] = apart[i * s.stride];                                                               \
                else                                                                                              \
                    apart[i * s.stride] = group[i];                                                               \
            }                                                                                                     \
        }                                                                                                         \
    }
// NOLINTEND(bugprone-macro-parentheses)
CPU_ELEMENT_SIZES(DEFINE_MOVES)

void fr_cpu_interleave(cpu_short_slices slices, const void *source, cpu_slice_group *group) {
#define MOVE_IN(width, T) \
    if (slices.size == (width)) move_##width(slices, (void *)source, (void *)group->bytes, true);
    CPU_ELEMENT_SIZES(MOVE_IN)
}

// Only floats come back out.
void fr_cpu_deinterleave(cpu_short_slices slices, const cpu_slice_group *group, void *target) {
    if (slices.size == 4)
        move_4(slices, target, (void *)group->bytes, false);
    else
        move_8(slices, target, (void *)group->bytes, false);
}
