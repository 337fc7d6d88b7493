#include "base/descriptor.h"

#include <errno.h>
#include <sys/uio.h>
#include <unistd.h>

fr_inode fr_descriptor_inode(int descriptor) {
    struct stat file;
    return fstat(descriptor, &file) == 0 ? fr_inode_of(&file) : (fr_inode){0};
}

bool fr_descriptor_is_on(int descriptor, fr_inode inode) {
    return fr_inode_equal(fr_descriptor_inode(descriptor), inode);
}

void fr_descriptor_close(int descriptor, fr_inode inode) {
    struct stat file; // on NFS, fstat fails if another host has removed the file
    if (fstat(descriptor, &file) == 0 ? fr_inode_equal(fr_inode_of(&file), inode) : errno != EBADF) close(descriptor);
}

ssize_t fr_read_at(int descriptor, off_t offset, size_t size, void *bytes) {
    size_t done = 0;
    while (done < size) {
        ssize_t got = pread(descriptor, (char *)bytes + done, size - done, offset + (off_t)done);
        if (got == 0) break;
        if (got < 0 && errno != EINTR) return -1;
        if (got > 0) done += (size_t)got;
    }
    return (ssize_t)done;
}

bool fr_copy_mapped(void *to, const void *mapped, size_t size) {
    for (size_t done = 0; done < size;) {
        struct iovec local = {(char *)to + done, size - done}, remote = {(char *)mapped + done, size - done};
        ssize_t got = process_vm_readv(gettid(), &local, 1, &remote, 1, 0);
        if (got <= 0) return false;
        done += (size_t)got;
    }
    return true;
}
