#include "formats/npz.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#define ZLIB_CONST
#include <zlib.h>

#include "formats/npy.h"
#include "formats/npz_names.h"

#define LOCAL_SIGNATURE "PK\x03\x04"
#define CENTRAL_SIGNATURE "PK\x01\x02"
#define END_SIGNATURE "PK\x05\x06"
#define END64_SIGNATURE "PK\x06\x06"
#define LOCATOR_SIGNATURE "PK\x06\x07"
#define SUFFIX ".npy"

enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, END64_BYTES = 56, LOCATOR_BYTES = 20, SUFFIX_BYTES = 4 };
enum { METHOD_STORED = 0, METHOD_DEFLATED = 8, FLAG_ENCRYPTED = 1, FLAG_UTF8 = 0x800, EXTRA_ZIP64 = 1 };
enum { ZIP64_VERSION = 45, FIRST_OF_1980 = 0x21, MAX_DEFLATE_RATIO = 1032 };

// ---- Reading ----

// NULL unless that many bytes lie at `offset` and start with `signature`.
static const uint8_t *record_at(span file, uint64_t offset, uint64_t size, const char *signature) {
    if (offset > file.size || size > file.size - offset) return NULL;
    return bytes_start_with(file.data + offset, size, signature) ? file.data + offset : NULL;
}

static ferrule_status *damaged(const char *part) {
    return bad_input("it is a zip archive, but is cut short or damaged (in its %s)", part);
}

bool npz_recognise(const uint8_t *data, size_t size) {
    return bytes_start_with(data, size, LOCAL_SIGNATURE) || bytes_start_with(data, size, END_SIGNATURE);
}

static ferrule_status *find_directory(span file, uint64_t *offset, uint64_t *count) {
    const uint8_t *end = NULL;
    for (size_t comment = 0; !end && comment <= UINT16_MAX && comment + END_BYTES <= file.size; comment++)
        end = record_at(file, file.size - END_BYTES - comment, END_BYTES, END_SIGNATURE);
    if (!end) return damaged("directory");
    *count = load_little_endian(end + 10, 2);
    *offset = load_little_endian(end + 16, 4);
    const uint8_t *locator =
        record_at(file, (uint64_t)(end - file.data) - LOCATOR_BYTES, LOCATOR_BYTES, LOCATOR_SIGNATURE);
    if (locator) {
        const uint8_t *end64 = record_at(file, load_little_endian(locator + 8, 8), END64_BYTES, END64_SIGNATURE);
        if (!end64) return damaged("directory");
        *count = load_little_endian(end64 + 32, 8);
        *offset = load_little_endian(end64 + 48, 8);
    }
    return *count <= file.size / CENTRAL_BYTES ? NULL : damaged("directory");
}

// Each of the three numbers that is all ones has its real value in the zip64 field, in this order.
static bool widen_from_extra(span extra, uint64_t *const numbers[3]) {
    span field = {0};
    for (size_t at = 0; !field.data && at + 4 <= extra.size;) {
        size_t size = load_little_endian(extra.data + at + 2, 2);
        if (load_little_endian(extra.data + at, 2) == EXTRA_ZIP64 && record_at(extra, at + 4, size, ""))
            field = (span){extra.data + at + 4, size};
        at += 4 + size;
    }
    for (size_t i = 0, at = 0; i < 3; i++) {
        if (*numbers[i] != UINT32_MAX) continue;
        if (at + 8 > field.size) return false;
        *numbers[i] = load_little_endian(field.data + at, 8);
        at += 8;
    }
    return true;
}

static ferrule_status *locate_member(span file, const uint8_t *entry, span extra, npz_member *member) {
    uint64_t method = load_little_endian(entry + 10, 2), offset = load_little_endian(entry + 42, 4);
    if (load_little_endian(entry + 8, 2) & FLAG_ENCRYPTED) return bad_input("it is encrypted");
    if (method != METHOD_STORED && method != METHOD_DEFLATED)
        return bad_input("it is compressed by method %d; save it with numpy.savez_compressed", (int)method);
    member->deflated = method == METHOD_DEFLATED;
    member->crc = (uint32_t)load_little_endian(entry + 16, 4);
    member->stored_size = load_little_endian(entry + 20, 4);
    member->size = load_little_endian(entry + 24, 4);
    if (!widen_from_extra(extra, (uint64_t *const[]){&member->size, &member->stored_size, &offset}))
        return damaged("directory");
    const uint8_t *local = record_at(file, offset, LOCAL_BYTES, LOCAL_SIGNATURE);
    if (!local) return damaged("contents");
    offset += LOCAL_BYTES + load_little_endian(local + 26, 2) + load_little_endian(local + 28, 2);
    member->stored = record_at(file, offset, member->stored_size, "");
    bool plausible = member->deflated ? member->size / MAX_DEFLATE_RATIO <= member->stored_size
                                      : member->size == member->stored_size;
    return member->stored && plausible ? NULL : damaged("contents");
}

static bool ends_with(span name, const char *suffix) {
    return name.size >= strlen(suffix) && !memcmp(name.data + name.size - strlen(suffix), suffix, strlen(suffix));
}

static ferrule_status *name_member(npz_archive *archive, npz_member *member, span path) {
    member->name = strndup((const char *)path.data, path.size - SUFFIX_BYTES);
    member->decoded_name = member->name ? npz_name_decode(member->name) : NULL;
    char *again = member->decoded_name ? npz_name_encode(member->decoded_name) : NULL;
    if (!again) return out_of_memory();
    archive->encoded &= !strcmp(again, member->name);
    free(again);
    return NULL;
}

ferrule_status *npz_open(const uint8_t *data, size_t size, npz_archive *archive) {
    *archive = (npz_archive){.encoded = true};
    span file = {data, size};
    uint64_t offset = 0, count = 0;
    TRY(find_directory(file, &offset, &count));
    archive->members = calloc(count + 1, sizeof *archive->members);
    if (!archive->members) return out_of_memory();
    for (uint64_t i = 0; i < count; i++) {
        const uint8_t *entry = record_at(file, offset, CENTRAL_BYTES, CENTRAL_SIGNATURE);
        if (!entry) return damaged("directory");
        span name = {entry + CENTRAL_BYTES, load_little_endian(entry + 28, 2)};
        size_t extra_size = load_little_endian(entry + 30, 2);
        size_t entry_size = CENTRAL_BYTES + name.size + extra_size + load_little_endian(entry + 32, 2);
        if (!record_at(file, offset, entry_size, "")) return damaged("directory");
        offset += entry_size;
        if (ends_with(name, "data.pkl"))
            return bad_input("it is a PyTorch file; save the tensors with numpy.savez(path, name=tensor.numpy())");
        bool is_resource_fork =
            bytes_start_with(name.data, name.size, "__MACOSX/") && memmem(name.data, name.size, "/._", 3);
        if (!ends_with(name, SUFFIX) || is_resource_fork) continue;
        npz_member *member = &archive->members[archive->count++];
        TRY(name_member(archive, member, name));
        TRY(locate_member(file, entry, (span){name.data + name.size, extra_size}, member));
    }
    return archive->count ? NULL : bad_input("it is a zip archive with no .npy arrays in it");
}

void npz_close(npz_archive *archive) {
    for (size_t i = 0; i < archive->count; i++) {
        free(archive->members[i].name);
        free(archive->members[i].decoded_name);
    }
    free(archive->members);
    *archive = (npz_archive){0};
}

static ferrule_status *inflate_member(const npz_member *member, uint8_t *contents) {
    z_stream stream = {.next_in = member->stored, .next_out = contents};
    if (inflateInit2(&stream, -MAX_WBITS) != Z_OK) return out_of_memory();
    int result = Z_OK;
    while (result == Z_OK) { // zlib counts in 32 bits
        uint64_t input = member->stored_size - (uint64_t)(stream.next_in - member->stored);
        uint64_t room = member->size - (uint64_t)(stream.next_out - contents);
        stream.avail_in = input < UINT_MAX ? (uInt)input : UINT_MAX;
        stream.avail_out = room < UINT_MAX ? (uInt)room : UINT_MAX;
        result = inflate(&stream, Z_NO_FLUSH);
    }
    bool complete = result == Z_STREAM_END && stream.next_out == contents + member->size;
    inflateEnd(&stream);
    return complete ? NULL : bad_input("its compressed data is damaged");
}

ferrule_status *npz_decode(const npz_member *member, ferrule_dtype expected, ferrule_value **tensor) {
    uint8_t *inflated = member->deflated ? malloc(member->size + 1) : NULL;
    if (member->deflated && !inflated) return out_of_memory();
    ferrule_status *status = inflated ? inflate_member(member, inflated) : NULL;
    const uint8_t *contents = inflated ? inflated : member->stored;
    if (!status && crc32_z(0, contents, member->size) != member->crc)
        status = bad_input("it is damaged: its checksum is wrong");
    if (!status) status = npy_decode(contents, member->size, expected, tensor);
    free(inflated);
    return error_context(status, "array '%s'", member->name);
}

// ---- Writing: always as zip64, so that no size needs a case of its own ----

typedef struct written_member {
    const char *name;
    ferrule_value *tensor;
    uint64_t offset, size;
    uint32_t crc;
} written_member;

typedef struct zip_stream {
    FILE *file;
    uint64_t offset;
} zip_stream;

static void put_bytes(zip_stream *stream, const void *data, size_t size) {
    fwrite(data, 1, size, stream->file);
    stream->offset += size;
}

static void put(zip_stream *stream, uint64_t value, size_t width) {
    put_bytes(stream, &value, width);
}

static void put_member_header(zip_stream *stream, const written_member *member, bool central) {
    size_t zip64_bytes = central ? 24 : 16;
    put_bytes(stream, central ? CENTRAL_SIGNATURE : LOCAL_SIGNATURE, 4);
    if (central) put(stream, ZIP64_VERSION, 2);
    put(stream, ZIP64_VERSION, 2);
    put(stream, FLAG_UTF8, 2);
    put(stream, METHOD_STORED, 2);
    put(stream, 0, 2); // the time
    put(stream, FIRST_OF_1980, 2);
    put(stream, member->crc, 4);
    put(stream, UINT64_MAX, 8); // both sizes
    put(stream, strlen(member->name) + SUFFIX_BYTES, 2);
    put(stream, 4 + zip64_bytes, 2);
    if (central) {
        put(stream, 0, 4);          // the comment's length, and the disk
        put(stream, 0, 6);          // attributes
        put(stream, UINT32_MAX, 4); // the offset
    }
    put_bytes(stream, member->name, strlen(member->name));
    put_bytes(stream, SUFFIX, SUFFIX_BYTES);
    put(stream, EXTRA_ZIP64, 2);
    put(stream, zip64_bytes, 2);
    put(stream, member->size, 8);
    put(stream, member->size, 8);
    if (central) put(stream, member->offset, 8);
}

static void put_end(zip_stream *stream, uint64_t directory, uint64_t count) {
    uint64_t end64 = stream->offset;
    put_bytes(stream, END64_SIGNATURE, 4);
    put(stream, END64_BYTES - 12, 8);
    put(stream, ZIP64_VERSION, 2);
    put(stream, ZIP64_VERSION, 2);
    put(stream, 0, 8); // the disks
    put(stream, count, 8);
    put(stream, count, 8);
    put(stream, end64 - directory, 8);
    put(stream, directory, 8);

    put_bytes(stream, LOCATOR_SIGNATURE, 4);
    put(stream, 0, 4);
    put(stream, end64, 8);
    put(stream, 1, 4); // the number of disks

    put_bytes(stream, END_SIGNATURE, 4);
    put(stream, 0, 4);          // the disks
    put(stream, UINT32_MAX, 4); // both counts
    put(stream, UINT64_MAX, 8); // the directory's size and offset
    put(stream, 0, 2);          // the comment's length
}

// The list of members ends with one that has no name.
static ferrule_status *write_members(FILE *file, const void *context) {
    written_member *members = (written_member *)context;
    zip_stream stream = {file, 0};
    size_t count = 0;
    for (written_member *member = members; member->name; member++, count++) {
        if (strlen(member->name) + SUFFIX_BYTES > UINT16_MAX) return bad_input("a name is too long for a .npz file");
        bytes contents;
        TRY(npy_encode(member->tensor, &contents));
        member->offset = stream.offset;
        member->size = contents.size;
        member->crc = (uint32_t)crc32_z(0, contents.data, contents.size);
        put_member_header(&stream, member, false);
        put_bytes(&stream, contents.data, contents.size);
        free(contents.data);
    }
    uint64_t directory = stream.offset;
    for (size_t i = 0; i < count; i++) put_member_header(&stream, &members[i], true);
    put_end(&stream, directory, count);
    return NULL;
}

ferrule_status *npz_write(const char *path, const char *const *names, ferrule_value *const *tensors, size_t count) {
    if (!count) return bad_input("there are no tensors to write to %s", path);
    written_member *members = calloc(count + 1, sizeof *members);
    if (!members) return out_of_memory();
    for (size_t i = 0; i < count; i++) members[i] = (written_member){names[i], tensors[i]};
    ferrule_status *status = file_write(path, write_members, members);
    free(members);
    return status;
}
