// The step that typed_product.c plans.
#ifndef CPU_TYPED_PRODUCT_STEP_H
#define CPU_TYPED_PRODUCT_STEP_H

#include "cpu/kernels/typed_gemm.h"
#include "cpu/loop_nest.h"
#include "cpu/matrix.h"

enum { LEFT, RIGHT, RESULT, ADDEND, OPERANDS };

typedef enum method { PANELS, DOTS, SMALL, FEW_ROWS } method;

// The tiling walks the result. For DOTS its columns are the loop that the kernel runs, and for SMALL they are matrices.
// FEW_ROWS is a small matrix times a wide one, each of whose vectors of columns counts as a small matrix.
typedef struct product_step {
    method method;
    const cpu_typed_gemm_kernels *kernels;
    cpu_typed_gemm gemm; // its type, factors and K, and for SMALL its N
    cpu_ref refs[OPERANDS];
    cpu_tiling tiling;
    int64_t size, lanes;     // of an element in bytes, and of a vector in elements
    int64_t left_k, right_k; // strides along K
    int64_t block_k, panel_width;
    const char *panels;     // the constant's, one after another; the last is only as many vectors wide as it needs
    bool reads_in_place;    // a fed matrix is packed only where a panel ends within a vector
    int64_t left_row_bytes; // of a column-major left operand's block once it is transposed; 0 if it is read in place
    const cpu_thread_scratch *scratch; // for a panel, and then that block
} product_step;

fr_status fr_cpu_run_typed_product(const void *params, const cpu_context *context);
// Sets the step's `panels`, once its kernels and its panels' width are chosen.
fr_status fr_cpu_pack_typed_constant(cpu_lowering *lowering, const cpu_matrix_source *source, product_step *step);

#endif
