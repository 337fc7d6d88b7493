// Reading whole files, and replacing them atomically.
#ifndef FR_CLI_FILE_H
#define FR_CLI_FILE_H

#include <stdio.h>

#include "formats/error.h"

// `data` comes from malloc.
typedef struct bytes {
    uint8_t *data;
    size_t size;
} bytes;

// Bytes that belong to someone else.
typedef struct span {
    const uint8_t *data;
    size_t size;
} span;

// Reads a file or a pipe. A NUL, which `size` leaves out, follows the contents.
ferrule_status *file_read(const char *path, bytes *contents);

typedef ferrule_status *(*file_writer)(FILE *stream, const void *context);
// `path` ends up with all that `write` wrote, or stays as it was. A pipe or a device is written directly.
// A symbolic link is written through, and a file that is replaced passes on its owner, group and permissions.
ferrule_status *file_write(const char *path, file_writer write, const void *context);
ferrule_status *file_write_text(const char *path, const char *text);

bool file_is_same(const char *path, const char *other);
bool bytes_start_with(const uint8_t *data, size_t size, const char *prefix);
// Reads an unsigned little-endian number of `width` bytes.
uint64_t load_little_endian(const uint8_t *data, int width);

#endif
