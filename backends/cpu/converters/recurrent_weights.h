// A recurrent layer's matrix R, in float32 or block-scaled, and its product with the state in one time step.
#ifndef CPU_CONVERTERS_RECURRENT_WEIGHTS_H
#define CPU_CONVERTERS_RECURRENT_WEIGHTS_H

#include "cpu/scaled_matrix.h"

typedef struct cpu_recurrent_weights {
    cpu_matrix floats;
    cpu_scaled_matrix scaled; // takes the place of `floats` if it has panels
} cpu_recurrent_weights;

// Packs the matrix in the fastest form that the layer's precision allows for a batch of this size.
fr_status fr_cpu_pack_recurrent_weights(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                        int64_t batch, cpu_recurrent_weights *weights);

// The workspace that one thread needs for a product with this many rows. It is a whole number of cache lines.
int64_t fr_cpu_recurrent_workspace_bytes(const cpu_recurrent_weights *weights, int64_t rows);

// Adds the product to C, on the calling thread. For `backwards`, see cpu_gemv.
void fr_cpu_add_recurrent_product(const cpu_gemm *gemm, const cpu_recurrent_weights *weights, bool backwards,
                                  void *workspace);
// The same on all threads, with a workspace for each.
void fr_cpu_share_recurrent_product(const cpu_context *context, const cpu_gemm *gemm,
                                    const cpu_recurrent_weights *weights, void *workspaces);

#endif
