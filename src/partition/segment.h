// A part of a graph, given to one backend on one device.
#ifndef FR_PARTITION_SEGMENT_H
#define FR_PARTITION_SEGMENT_H

#include "backend/device.h"

#define FR_MAX_CANDIDATES 8

typedef struct fr_segment {
    const char *name; // unique in its session, and the same each time the model is opened with these options
    // Its own tidy graph, with the shape arithmetic that it needs repeated in it. Outputs are distinct.
    fr_graph *graph;
    // For each input, whether its elements decide shapes and so belong to the signature.
    const bool *keyed_inputs;
    // Its outputs go only to the user: it is not in a body, and no later part reads them.
    bool gives_final_outputs;
    // The device that it was given, then those that can take all of it if that one fails to build it, in order.
    const ferrule_device *candidates[FR_MAX_CANDIDATES];
    int candidate_count;
    // The fallback has it only for speed, and the next candidate is `reference`. That takes over any run which the
    // fallback fails, or might answer otherwise.
    bool is_reference_work;
    // A device with quick plans that can run it until there is an engine; NULL if a run must wait.
    const ferrule_device *stand_in;
} fr_segment;

#endif
