// The images of a graph: the float32 tensors round its convolutions, with the batch along axis 0 and the channels along
// axis 1. Their ranks and channel counts follow from the filters, so they hold for any input.
#ifndef FR_REWRITES_INT8_IMAGES_H
#define FR_REWRITES_INT8_IMAGES_H

#include "graph/graph.h"

// How an image is made from other images. Each of these keeps the items of a batch apart and in place.
typedef enum fr_image_source {
    FR_IMAGE_FOREIGN,   // in some other way, or not from images
    FR_IMAGE_CONVOLVED, // by a Conv with constant filters
    // By picking elements: max pooling, nearest resizing, and joining or cutting along the channels. Rounding the
    // inputs gives the same as rounding the result.
    FR_IMAGE_PICKED,
    FR_IMAGE_MAPPED,   // by an element-wise node or a batch normalisation
    FR_IMAGE_AVERAGED, // by average pooling
    FR_IMAGE_FILTERED, // by a node that needs floats, such as ConvTranspose, a group norm or linear resizing
} fr_image_source;

typedef struct fr_image {
    int rank; // 0 if the edge is not an image
    fr_image_source source;
    int64_t channels;
    int64_t first; // for a part of a Split or a Slice: the input's channel that it starts at
    bool is_pixel; // it comes from a mean of all pixels, as a gate or a classifier's features do
} fr_image;

// Fills `images`, which is zeroed and has an entry for each edge id of the tidy graph.
void fr_find_images(const fr_graph *graph, fr_image *images);
// Marks, by edge id, the edges that need a calibration along axis 1 if convolutions are to be quantised. Single pixels
// are left out: a few samples say too little of their ranges, and scaling them in each run costs nothing.
fr_status fr_mark_images(const fr_graph *graph, bool *is_image);

// How the node makes its outputs.
static inline fr_image_source fr_image_source_of(const fr_image *images, const fr_node *node) {
    return fr_node_output(node, 0) ? images[node->outputs[0]->id].source : FR_IMAGE_FOREIGN;
}

// Whether the node is a float32 Conv with constant filters whose shape suits its groups.
bool fr_is_constant_conv(const fr_node *node);

#endif
