// Hashing spans of memory as fast as they can be read, by which torch.compile's backend sees that a weight has changed.
#include "native.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define CHUNK_BYTES ((size_t)256 << 10)
// Hashing this much takes several times as long as starting a thread.
#define BYTES_PER_THREAD ((size_t)4 << 20)
#define MAX_THREADS 16 // more would only wait for memory

typedef struct span {
    const char *start;
    size_t size;
} span;

// A span's digest is the sum of its chunks' hashes, each seeded with its offset, so that their order counts.
typedef struct job {
    const span *spans;
    size_t count;
    _Atomic uint64_t *digests;
    atomic_size_t next_chunk; // counted through all the spans
} job;

static uint64_t hash(const void *bytes, size_t size, uint64_t seed) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return native_hash_avx2(bytes, size, seed);
#endif
    return XXH3_64bits_withSeed(bytes, size, seed);
}

static void *hash_chunks(void *context) {
    job *work = context;
    size_t chunk = 0, claimed = atomic_fetch_add(&work->next_chunk, 1);
    for (size_t i = 0; i < work->count; i++) {
        const span *one = &work->spans[i];
        for (size_t at = 0; at < one->size; at += CHUNK_BYTES) {
            if (chunk++ != claimed) continue;
            atomic_fetch_add(&work->digests[i], hash(one->start + at, Py_MIN(CHUNK_BYTES, one->size - at), at));
            claimed = atomic_fetch_add(&work->next_chunk, 1);
        }
    }
    return NULL;
}

// The threads last for one call, so a fork leaves nothing behind. The caller does the share of any that fails to start.
static void run_job(job *work, size_t threads) {
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    while (started + 1 < threads && pthread_create(&helpers[started], NULL, hash_chunks, work) == 0) started++;
    hash_chunks(work);
    while (started) pthread_join(helpers[--started], NULL);
}

PyObject *native_digest(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer pairs;
    Py_ssize_t threads;
    if (!PyArg_ParseTuple(args, "y*n", &pairs, &threads)) return NULL;
    job work = {pairs.buf, (size_t)pairs.len / sizeof(span)};
    size_t total = 0;
    bool has_memory = true;
    for (size_t i = 0; i < work.count; i++) {
        total += work.spans[i].size;
        has_memory &= work.spans[i].start || !work.spans[i].size;
    }
    PyObject *result = NULL;
    if (!has_memory) {
        PyErr_SetString(PyExc_RuntimeError, "a weight has elements, but its memory has been freed");
    } else if ((work.digests = PyMem_Calloc(work.count, sizeof *work.digests))) {
        size_t worth = Py_MIN(total / BYTES_PER_THREAD, MAX_THREADS);
        WITHOUT_GIL(run_job(&work, Py_MIN(worth, (size_t)threads)));
        result = PyBytes_FromStringAndSize((const char *)work.digests, (Py_ssize_t)(work.count * sizeof *work.digests));
        PyMem_Free(work.digests);
    } else {
        PyErr_NoMemory();
    }
    PyBuffer_Release(&pairs);
    return result;
}
