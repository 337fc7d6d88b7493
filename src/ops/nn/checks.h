// What the type and shape rules of neural-network operators need beyond ops/rules.h.
#ifndef FR_OPS_NN_CHECKS_H
#define FR_OPS_NN_CHECKS_H

#include <inttypes.h>

#include "ops/rules.h"

#define FR_SHAPE(...) ((fr_shape){(int)FR_COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

#define FR_BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define FR_ALL_INPUTS UINT32_MAX

// Checks that each of `inputs` (made with FR_INPUT) that is present is a tensor of one of `types`.
fr_status fr_inputs_among(const fr_node *node, uint32_t inputs, uint64_t types);
// The same, and that they all have one type.
fr_status fr_inputs_alike(const fr_node *node, uint32_t inputs, uint64_t types);
// Gives every output the first input's type.
void fr_type_outputs_as_input(fr_node *node);
// An attribute that names a float type to compute in. Exporters also write 0, which means `otherwise`.
fr_status fr_float_dtype_attribute(const fr_node *node, const char *name, ferrule_dtype otherwise,
                                   ferrule_dtype *dtype);
// Whether an output is read by a node or by the graph's user.
bool fr_output_is_used(const fr_node *node, int output);

// Each passes if the input is left out.
fr_status fr_input_has_rank(const fr_call *call, int input, int least, int most);
fr_status fr_input_has_shape(const fr_call *call, int input, fr_shape shape);
fr_status fr_input_is_single(const fr_call *call, int input);
fr_status fr_input_broadcasts_to(const fr_call *call, int input, const fr_shape *target);

// Does nothing if the node has no such output.
void fr_shape_output(fr_call *call, int output, fr_shape shape);

#endif
