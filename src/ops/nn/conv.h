// The parts of convolution that its float and quantised operators share.
#ifndef FR_OPS_NN_CONV_H
#define FR_OPS_NN_CONV_H

#include "ops/window.h"

// Checks input 0 against the weights and the bias (inputs' indices; -1 for no bias), and sets the output's shape.
fr_status fr_conv_shapes(fr_call *call, int weights, int bias);
// The sums, in the output's layout, of `x` (in input 0's layout) convolved with `w` (in `weights`' layout).
fr_status fr_conv_sums(const fr_call *call, int weights, const double *x, const double *w, double **sums);
// Adds the input `bias`, if present, to each channel of sums in the output's layout.
void fr_conv_add_bias(const fr_call *call, int bias, double *sums);
double fr_conv_flops(const fr_call *call, int weights);
// The channels, and each spatial axis but those along which an output position reads just the same input position.
uint32_t fr_conv_mixed_axes(const fr_call *call, int weights);

// Col2Im's result, and the window that would cut it into the input's columns.
fr_status fr_col2im_geometry(const fr_call *call, fr_shape *image, fr_window *window);

#endif
