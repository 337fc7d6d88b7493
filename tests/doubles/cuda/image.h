// What the double's NVRTC makes of a kernel: a header, and then a shared library for the host.
#ifndef CUDA_DOUBLE_IMAGE_H
#define CUDA_DOUBLE_IMAGE_H

#define IMAGE_MAGIC "double"
#define MOST_POINTERS 64

typedef struct image_header {
    char magic[8];
    int architecture;
    int is_virtual; // as PTX is, and so runs on later devices too
    int flushes;    // subnormal numbers to zero
    unsigned long library_bytes;
} image_header;

typedef struct position {
    unsigned x;
} position;

// The library exports one, named `entry`. A kernel takes pointers, and then one struct.
typedef struct kernel_entry {
    unsigned pointer_count, struct_bytes;
    void (*run)(void *const *pointers, const void *last);
    position thread, block, block_size, grid_size;
    void (*barrier)(void);
} kernel_entry;

#endif
