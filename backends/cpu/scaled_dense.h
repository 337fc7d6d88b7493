// Which dense layers take the block-scaled GEMM.
#ifndef CPU_SCALED_DENSE_H
#define CPU_SCALED_DENSE_H

#include "cpu/scaled_matrix.h"

// Packs the weights of a layer with this many rows as int16, if its precision allows that, it is faster, and they suit.
// Otherwise `matrix->words.panels` is NULL.
fr_status fr_cpu_pack_int16_layer(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                  int64_t rows, cpu_scaled_matrix *matrix);
// The same as int8 if that is allowed, faster and suits, and otherwise as int16.
fr_status fr_cpu_pack_scaled_layer(cpu_lowering *lowering, const fr_node *layer, const cpu_matrix_source *source,
                                   int64_t rows, cpu_scaled_matrix *matrix);
// Column n of an int16 matrix with one run, into the K elements of a float tensor.
void fr_cpu_int16_column(const cpu_scaled_matrix *matrix, int64_t n, fr_tensor *column);

#endif
