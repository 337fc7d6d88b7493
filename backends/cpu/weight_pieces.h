// Making prepared (packed or transformed) forms of weights, without holding a whole unpacked weight in memory.
#ifndef CPU_WEIGHT_PIECES_H
#define CPU_WEIGHT_PIECES_H

#include "cpu/lowering.h"

// The key of a prepared form, apart from the weight: its kind, a number that it depends on, and the scales (if not
// NULL) that are folded into it.
fr_key fr_cpu_recipe(const char *kind, int64_t variant, const float *scale, int64_t scale_count);
// As fr_prepared_get, for the form of `weight` that `recipe` names, on this target. A constant that was folded from the
// signature's values has no key, so its form is kept with the plan instead.
fr_status fr_cpu_prepare(cpu_lowering *lowering, const fr_weight *weight, fr_key recipe, int64_t size, fr_fill_fn fill,
                         const void *context, const void **bytes);
// Whether a method may ask for that form. A stand-in gets it only if an engine has had it made.
bool fr_cpu_may_prepare(const cpu_lowering *lowering, const fr_weight *weight, fr_key recipe);

// A run of a weight's elements, to be read in pieces of `piece` elements; the last may be shorter.
typedef struct cpu_weight_pieces {
    const fr_weight *weight;
    int64_t first, count, piece;
    bool widen; // float16 and bfloat16 elements come as float32
    // Called for several pieces at once, from the pool's threads.
    void (*visit)(const void *context, int64_t piece, const void *elements, int64_t count);
    const void *context;
} cpu_weight_pieces;

fr_status fr_cpu_visit_weight(const ferrule_device *device, const cpu_weight_pieces *pieces);

#endif
