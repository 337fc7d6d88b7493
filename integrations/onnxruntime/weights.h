// The files that hold a model's large weights. Ferrule reads each weight when it packs it, and keeps no other copy,
// so a weight is named in the host's own data file if it has one, and is otherwise put in a file without a name.
// The application may have decrypted those, so that file is in memory unless the user lets weights go to disk.
#ifndef EP_WEIGHTS_H
#define EP_WEIGHTS_H

#include "graph.h"

typedef struct ep_weights {
    ep_pool *pool;
    const char *model_path; // beside which the host's data files are; NULL if they are not to be used
    const char **locations, **paths;
    size_t file_count;
    struct ep_copied_weight *copied;
    size_t copied_bytes;
    int descriptor; // of the file without a name, or -1
} ep_weights;

OrtStatus *ep_weights_begin(ep_weights *weights, ep_pool *pool, const ep_graph *graph, bool may_use_host_files);
// Says where the weight will be. The tensor's data must last until ep_weights_write.
OrtStatus *ep_weights_add(ep_weights *weights, const ep_value *value, const ep_tensor *tensor, const char **location,
                          int64_t *offset);
// Completes the list of files. With `hollow`, what would be copied reads as zeros and takes no room.
OrtStatus *ep_weights_write(ep_weights *weights, bool hollow, bool may_use_disk);
void ep_weights_end(ep_weights *weights);

#endif
