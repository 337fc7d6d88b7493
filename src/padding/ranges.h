// The ranges of values that bounds.c follows through a packed region, and the rules that give a node's from those of
// its inputs. A *row* is all the elements that one token has in a tensor.
#ifndef FR_PADDING_RANGES_H
#define FR_PADDING_RANGES_H

#include <float.h>
#include <math.h>

#include "padding/bounds.h"

// Ties a tensor to the lengths of another's slices, which shows that a spelled-out norm such as
// x / sqrt(mean(x * x) + epsilon) is bounded, however large x is. Each element goes with one slice of `of` along
// `axes`. It is at least factor * length^power if the power is positive, and otherwise at most that.
typedef struct fr_length_tie {
    const fr_edge *of; // NULL if there is no tie
    uint32_t axes;
    double factor, power;
} fr_length_tie;

// What holds for the row of every token, dead or live. A constant counts as one row.
typedef struct fr_value_range {
    double low, high;
    // The Euclidean distance of a row from one that is `centre` throughout is at most `norm`. Only quantised values
    // have a centre other than 0, which is their zero point.
    double centre, norm;
    int64_t tokens; // T; 0 for a tensor that is not packed
    fr_length_tie tie;
    fr_bounds_fault fault; // if this has a node, elements may be infinite or NaN, and the bounds mean nothing
} fr_value_range;

// One application of a rule.
typedef struct fr_range_call {
    const fr_node *node;
    const fr_value_range *ranges; // by edge id
    const fr_summariser *summariser;
    int64_t tokens;
    fr_bounds_fault fault; // the first that an operand had, or that the rule found
    fr_status status;
} fr_range_call;

// Gives the range of the node's outputs in exact arithmetic. `norm` may be infinite or NaN.
typedef fr_value_range (*fr_range_rule)(fr_range_call *call);

// These return NULL for a node that their file has no rule for.
fr_range_rule fr_elementwise_range_rule(const fr_node *node);
fr_range_rule fr_row_range_rule(const fr_node *node);

// Widens a rule's result for the rounding and overflow of the output's type, and bounds its norm by its interval.
fr_value_range fr_range_of_result(fr_range_call *call, fr_value_range y, const fr_edge *output);

// ---- For rules ----

// An input's range as it is stored. An input that is left out is 0.
fr_value_range fr_stored_range(fr_range_call *call, int input);
// The same with a centre of 0.
fr_value_range fr_input_range(fr_range_call *call, int input);
// The same for an input that is broadcast to the node's output, whose repeats add to its norm.
fr_value_range fr_broadcast_range(fr_range_call *call, int input);
// Summarises a constant input as a matrix.
fr_weight_summary fr_input_matrix(fr_range_call *call, int input, int64_t columns, bool is_transposed);
// Notes that the node may give an infinity or a NaN, unless an operand already does. Returns a range for the rule to
// return.
fr_value_range fr_range_fault(fr_range_call *call, const char *cause);
// All the values of an integer type, or of bool.
fr_value_range fr_integer_range(ferrule_dtype dtype);
// The number of elements in a row of the edge.
double fr_row_width(const fr_range_call *call, const fr_edge *edge);

static inline fr_value_range fr_range_between(double low, double high) {
    return (fr_value_range){low, high, .norm = INFINITY};
}

static inline fr_value_range fr_range_within(double largest, double norm) {
    return (fr_value_range){-largest, largest, .norm = norm};
}

// The largest distance of an element from `centre`.
static inline double fr_range_reach(fr_value_range range, double centre) {
    return fmax(fabs(range.low - centre), fabs(range.high - centre));
}

static inline double fr_range_largest(fr_value_range range) {
    return fr_range_reach(range, 0);
}

// The norm of a row of `width` elements, once any value in the range `centres` has been subtracted from each.
static inline double fr_norm_about(fr_value_range range, fr_value_range centres, double width) {
    double farthest = fmax(fr_range_reach(range, centres.low), fr_range_reach(range, centres.high));
    return fmin(range.norm + fr_range_reach(centres, range.centre) * sqrt(width), farthest * sqrt(width));
}

#endif
