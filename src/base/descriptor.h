// Safe use of descriptors and mappings that stay open for a long time. Two things can happen to them. An application
// that daemonises closes every descriptor, after which the same number may refer to another file. And any process may
// truncate a mapped file.
#ifndef FR_BASE_DESCRIPTOR_H
#define FR_BASE_DESCRIPTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <sys/types.h>

typedef struct fr_inode {
    dev_t device;
    ino_t number;
} fr_inode;

static inline fr_inode fr_inode_of(const struct stat *file) {
    return (fr_inode){file->st_dev, file->st_ino};
}

static inline bool fr_inode_equal(fr_inode a, fr_inode b) {
    return a.device == b.device && a.number == b.number;
}

// Returns zeros if the descriptor is not open.
fr_inode fr_descriptor_inode(int descriptor);
bool fr_descriptor_is_on(int descriptor, fr_inode inode);
// Closes the descriptor, unless it now refers to a file other than `inode`.
void fr_descriptor_close(int descriptor, fr_inode inode);

// Like pread, but it gives fewer than `size` bytes only at the end of the file.
ssize_t fr_read_at(int descriptor, off_t offset, size_t size, void *bytes);
// Copies from a mapped file. If the file has been truncated it returns false, where memcpy would raise SIGBUS.
bool fr_copy_mapped(void *to, const void *mapped, size_t size);

#endif
