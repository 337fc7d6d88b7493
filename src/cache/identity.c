#include "cache/identity.h"

#include <pthread.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include "base/numbers.h"
#include "source_digest.h"

// Hashing this much costs about as much as looking a digest up.
#define SMALL_SOURCE_BYTES ((int64_t)256 << 10)
// Up to this much is hashed on the request path without asking whether it will pay.
#define SMALL_MODEL_BYTES ((int64_t)1 << 20)
#define SAMPLE_COUNT 8
#define SAMPLE_BYTES 1024

fr_key fr_library_key(void) {
    return fr_key_string((fr_key){0}, FERRULE_VERSION " " FR_SOURCE_DIGEST);
}

static fr_key processor_key;

// From its instruction sets, and not its model, so that a fleet of similar machines can share a bundle.
static void name_processor(void) {
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    unsigned basic = b & (bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    unsigned amx = d & (7u << 22);
    unsigned vnni = c & bit_AVX512VNNI;
    a = 0;
    __get_cpuid_count(7, 1, &a, &b, &c, &d);
    uint64_t features[] = {basic, amx, vnni, a & (3u << 4) /* AVX-VNNI and bf16 */};
#else
    uint64_t features[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
#endif
    processor_key = fr_key_bytes(processor_key, features, sizeof features);
}

fr_key fr_target_key(const fr_segment *segment, const ferrule_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, name_processor);
    const fr_settings *settings = device->settings;
    fr_key key = fr_key_join(processor_key, fr_graph_key(segment->graph));
    const char *names[] = {segment->name, device->name, device->version, settings->precision};
    for (size_t i = 0; i < FR_COUNT_OF(names); i++) key = fr_key_string(key, names[i]);
    key = fr_key_int(fr_key_int(key, settings->cpu_isa), settings->winograd);
    key = fr_key_int(key, settings->flush_subnormals);

    // In any order. Where the library was found does not matter, since its version is there.
    fr_key all = {0};
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (strcmp(name, "library") == 0) continue;
        fr_key one = fr_key_string(fr_key_string((fr_key){0}, name), value);
        all = (fr_key){all.low + one.low, all.high + one.high};
    }
    return fr_key_join(key, all);
}

fr_status fr_read_source(const void *source, int64_t offset, size_t size, void *bytes) {
    return fr_source_read(source, offset, size, bytes);
}

static bool is_small(const fr_source *source) {
    return source->size <= SMALL_SOURCE_BYTES;
}

static bool can_be_noted(const fr_source *source) {
    return source->descriptor >= 0 && !is_small(source);
}

static fr_key note_key(const fr_source *source) {
    fr_key key = fr_file_identity(source->file_device, source->file_inode, source->file_size, source->modified_ns,
                                  source->changed_ns);
    return fr_key_int(fr_key_int(key, source->offset), source->size);
}

// Equal for equal models, and seldom for others. It decides only whether to hash the whole.
static fr_status likeness_key(const fr_model *model, fr_key *key) {
    *key = fr_key_string(fr_library_key(), "likeness");
    for (size_t i = 0; i < model->sources.count; i++) {
        const fr_source *source = model->sources.items[i];
        *key = fr_key_int(*key, source->size);
        for (int sample = 0; sample < SAMPLE_COUNT && !is_small(source); sample++) {
            char bytes[SAMPLE_BYTES];
            FR_TRY(fr_source_read(source, source->size / SAMPLE_COUNT * sample, sizeof bytes, bytes));
            *key = fr_key_bytes(*key, bytes, sizeof bytes);
        }
    }
    return NULL;
}

static bool has_note(const fr_blob_store *store, fr_key key) {
    fr_blob note;
    bool found = fr_blob_open(store, key, FR_BLOB_DIGEST, &(fr_effort){0}, &note);
    fr_blob_close(&note);
    return found;
}

static bool seen_before(const fr_model *model, const fr_blob_store *store) {
    fr_key key;
    fr_status status = likeness_key(model, &key);
    ferrule_status_free(status);
    return !status && has_note(store, key);
}

static fr_status compute(const fr_source *source, const fr_effort *effort, fr_digest *digest) {
    // A digest that was begun before the file had settled is good for this session, but is not noted.
    bool settled = fr_file_settles_in(source->changed_ns) == 0;
    FR_TRY(fr_checksum_read(fr_read_source, source, 0, source->size, NULL, effort, &digest->sum));
    digest->known = true;
    digest->noted = !can_be_noted(source) || !settled;
    return NULL;
}

static void look_up(const fr_source *source, const fr_blob_store *store, fr_digest *digest) {
    fr_blob note;
    if (!fr_blob_open(store, note_key(source), FR_BLOB_DIGEST, &(fr_effort){0}, &note)) return;
    if (note.size == sizeof digest->sum) {
        memcpy(&digest->sum, note.bytes, note.size);
        digest->known = digest->noted = true;
    }
    fr_blob_close(&note);
}

bool fr_digests_recall(const fr_model *model, const fr_blob_store *store, const fr_effort *effort, fr_digest *digests) {
    int64_t unknown_bytes = 0;
    for (size_t i = 0; i < model->sources.count; i++) {
        if (can_be_noted(model->sources.items[i])) look_up(model->sources.items[i], store, &digests[i]);
        if (!digests[i].known) unknown_bytes += model->sources.items[i]->size;
    }
    if (unknown_bytes > SMALL_MODEL_BYTES && !seen_before(model, store)) return false;
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_status status = digests[i].known ? NULL : compute(model->sources.items[i], effort, &digests[i]);
        ferrule_status_free(status);
        if (status) return false;
    }
    return true;
}

// A note that cannot be written costs only time, and the folder's faults are reported by the writes that matter.
static void note(const fr_blob_store *store, fr_key key, const void *bytes, size_t size) {
    if (!has_note(store, key)) {
        ferrule_status_free(fr_blob_put(store, key, FR_BLOB_DIGEST, bytes, size));
    }
}

fr_status fr_digests_complete(const fr_model *model, const fr_blob_store *store, const fr_effort *effort,
                              fr_digest *digests) {
    int64_t bytes = 0;
    for (size_t i = 0; i < model->sources.count; i++) {
        const fr_source *source = model->sources.items[i];
        bytes += source->size;
        if (!digests[i].known) {
            if (store && can_be_noted(source)) fr_file_await_settling(source->changed_ns);
            FR_TRY(compute(source, effort, &digests[i]));
        }
        if (store && !digests[i].noted) note(store, note_key(source), &digests[i].sum, sizeof digests[i].sum);
        digests[i].noted = true;
    }
    if (!store || bytes <= SMALL_MODEL_BYTES) return NULL;
    fr_key likeness;
    FR_TRY(likeness_key(model, &likeness));
    note(store, likeness, "", 0);
    return NULL;
}

fr_key fr_digests_key(const fr_model *model, const fr_digest *digests) {
    fr_key key = fr_library_key();
    for (size_t i = 0; i < model->sources.count; i++) {
        key = fr_key_join(fr_key_string(key, model->sources.items[i]->location), digests[i].sum);
    }
    return key;
}
