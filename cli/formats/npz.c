#include "formats/npz.h"

#include <stdlib.h>
#include <string.h>
#include <zip.h>

#include "formats/npy.h"
#include "formats/npz_names.h"

#define SUFFIX ".npy"
// Deflate never compresses by more than this. A member that claims more is refused before memory is allocated for it.
#define MAX_DEFLATE_RATIO 1032
// ZIP's earliest date, 1 January 1980. With a fixed one, the same arrays always give the same file.
#define DOS_EPOCH 0x21

// ---- Reading ----

static ferrule_status *damaged(zip_error_t *error) {
    if (zip_error_code_zip(error) == ZIP_ER_MEMORY) return out_of_memory();
    if (zip_error_code_zip(error) == ZIP_ER_CRC) return bad_input("it is damaged: its checksum is wrong");
    // libzip 1.7 takes such a name for broken UTF-8, and has no flag to accept it.
    if (zip_error_code_zip(error) == ZIP_ER_INCONS)
        return bad_input("it is a zip archive, but is cut short or damaged, or an array's name has both control "
                         "characters and non-ASCII ones, which must then be percent-encoded");
    return bad_input("it is a zip archive, but is cut short or damaged (%s)", zip_error_strerror(error));
}

static ferrule_status *wrong_size(void) {
    return bad_input("it is a zip archive, but is cut short or damaged (an array's size is wrong)");
}

bool npz_recognise(const uint8_t *data, size_t size) {
    // The signature of a member, or of the directory's end if there is no member.
    return bytes_start_with(data, size, "PK\x03\x04") || bytes_start_with(data, size, "PK\x05\x06");
}

static bool ends_with(const char *name, const char *suffix) {
    return strlen(name) >= strlen(suffix) && !strcmp(name + strlen(name) - strlen(suffix), suffix);
}

static ferrule_status *add_member(npz_archive *archive, const zip_stat_t *entry, size_t file_size) {
    if (entry->encryption_method != ZIP_EM_NONE) return bad_input("it is encrypted");
    if (entry->comp_method != ZIP_CM_STORE && entry->comp_method != ZIP_CM_DEFLATE)
        return bad_input("it is compressed by method %d; save it with numpy.savez_compressed", entry->comp_method);
    if (entry->comp_size > file_size || entry->size / MAX_DEFLATE_RATIO > entry->comp_size) return wrong_size();
    npz_member *member = &archive->members[archive->count++];
    *member = (npz_member){.zip = archive->zip, .index = entry->index, .size = entry->size};
    member->name = strndup(entry->name, strlen(entry->name) - strlen(SUFFIX));
    member->decoded_name = member->name ? npz_name_decode(member->name) : NULL;
    char *again = member->decoded_name ? npz_name_encode(member->decoded_name) : NULL;
    if (!again) return out_of_memory();
    archive->encoded &= !strcmp(again, member->name);
    free(again);
    return NULL;
}

static ferrule_status *open_in_memory(span file, zip_t **zip) {
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t *source = zip_source_buffer_create(file.data, file.size, false, &error);
    *zip = source ? zip_open_from_source(source, ZIP_RDONLY, &error) : NULL;
    if (!*zip) zip_source_free(source);
    ferrule_status *status = *zip ? NULL : damaged(&error);
    zip_error_fini(&error);
    return status;
}

ferrule_status *npz_open(const uint8_t *data, size_t size, npz_archive *archive) {
    *archive = (npz_archive){.encoded = true};
    FR_TRY(open_in_memory((span){data, size}, &archive->zip));
    size_t count = (size_t)zip_get_num_entries(archive->zip, 0);
    archive->members = calloc(count + 1, sizeof *archive->members);
    if (!archive->members) return out_of_memory();
    for (size_t i = 0; i < count; i++) {
        zip_stat_t entry;
        if (zip_stat_index(archive->zip, i, ZIP_FL_ENC_RAW, &entry) != 0) return damaged(zip_get_error(archive->zip));
        if (ends_with(entry.name, "data.pkl"))
            return bad_input("it is a PyTorch file; save the tensors with numpy.savez(path, name=tensor.numpy())");
        bool is_resource_fork = !strncmp(entry.name, "__MACOSX/", strlen("__MACOSX/")) && strstr(entry.name, "/._");
        if (ends_with(entry.name, SUFFIX) && !is_resource_fork) FR_TRY(add_member(archive, &entry, size));
    }
    return archive->count ? NULL : bad_input("it is a zip archive with no .npy arrays in it");
}

void npz_close(npz_archive *archive) {
    for (size_t i = 0; i < archive->count; i++) {
        free(archive->members[i].name);
        free(archive->members[i].decoded_name);
    }
    free(archive->members);
    zip_discard(archive->zip);
    *archive = (npz_archive){0};
}

static ferrule_status *extract(const npz_member *member, uint8_t *contents) {
    zip_file_t *file = zip_fopen_index(member->zip, member->index, 0);
    if (!file) return damaged(zip_get_error(member->zip));
    // libzip compares the checksum only when a read reaches the end, so this asks for more than there should be.
    size_t done = 0;
    zip_int64_t got;
    while ((got = zip_fread(file, contents + done, member->size + 1 - done)) > 0) done += (size_t)got;
    ferrule_status *status = got < 0 ? damaged(zip_file_get_error(file)) : done != member->size ? wrong_size() : NULL;
    zip_fclose(file);
    return status;
}

ferrule_status *npz_decode(const npz_member *member, ferrule_dtype expected, ferrule_value **tensor) {
    uint8_t *contents = malloc(member->size + 1);
    ferrule_status *status = contents ? extract(member, contents) : out_of_memory();
    if (!status) status = npy_decode(contents, member->size, expected, tensor);
    free(contents);
    return fr_context(status, "array '%s'", member->name);
}

// ---- Writing: the archive is put together in memory, since libzip seeks and the file may be a pipe ----

static ferrule_status *write_error(zip_error_t *error) {
    if (zip_error_code_zip(error) == ZIP_ER_MEMORY) return out_of_memory();
    return fr_error(FERRULE_IO_ERROR, "cannot make a .npz file: %s", zip_error_strerror(error));
}

// libzip reads `array` only when the archive is closed.
static ferrule_status *add_array(zip_t *zip, const char *name, const npy_file *array) {
    char path[UINT16_MAX + 1];
    if (snprintf(path, sizeof path, "%s" SUFFIX, name) > UINT16_MAX)
        return bad_input("a name is too long for a .npz file");
    zip_buffer_fragment_t parts[] = {{array->start.data, array->start.size},
                                     {(uint8_t *)array->rest.data, array->rest.size}};
    zip_source_t *source = zip_source_buffer_fragment(zip, parts, FR_COUNT_OF(parts), false);
    zip_int64_t index = source ? zip_file_add(zip, path, source, ZIP_FL_ENC_UTF_8) : -1;
    if (index < 0) zip_source_free(source);
    bool failed = index < 0 || zip_set_file_compression(zip, index, ZIP_CM_STORE, 0) ||
                  zip_file_set_dostime(zip, index, 0, DOS_EPOCH, 0) ||
                  zip_file_set_external_attributes(zip, index, 0, ZIP_OPSYS_DOS, 0); // no mode, so the umask decides
    return failed ? write_error(zip_get_error(zip)) : NULL;
}

static ferrule_status *copy_out(FILE *stream, const void *context) {
    zip_source_t *memory = (zip_source_t *)context;
    char block[1 << 16];
    zip_int64_t got = zip_source_open(memory);
    while (got >= 0 && (got = zip_source_read(memory, block, sizeof block)) > 0) fwrite(block, 1, (size_t)got, stream);
    return got < 0 ? write_error(zip_source_error(memory)) : NULL;
}

ferrule_status *npz_write(const char *path, const char *const *names, ferrule_value *const *tensors, size_t count) {
    if (!count) return bad_input("there are no tensors to write to %s", path);
    npy_file *arrays = calloc(count, sizeof *arrays);
    zip_source_t *memory = zip_source_buffer_create(NULL, 0, false, NULL);
    zip_t *zip = memory ? zip_open_from_source(memory, ZIP_TRUNCATE, NULL) : NULL;
    if (zip) zip_source_keep(memory); // to read it after the archive is closed
    ferrule_status *status = arrays && zip ? NULL : out_of_memory();
    for (size_t i = 0; !status && i < count; i++) {
        status = npy_encode(tensors[i], &arrays[i]);
        if (!status) status = add_array(zip, names[i], &arrays[i]);
    }
    if (!status && zip_close(zip) != 0) status = write_error(zip_get_error(zip));
    if (status)
        zip_discard(zip);
    else
        status = file_write(path, copy_out, memory);
    zip_source_free(memory);
    for (size_t i = 0; arrays && i < count; i++) free(arrays[i].start.data);
    free(arrays);
    return status;
}
