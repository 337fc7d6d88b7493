// A device's memory, and the tensors that lie in it. Such a tensor has NULL data, holds numbers, and is not in a
// container. Work that uses it may still be queued: see graph/stream.h.
#ifndef FR_GRAPH_SPACE_H
#define FR_GRAPH_SPACE_H

#include "base/monitor.h"
#include "graph/value.h"

#define FR_MOST_IDLE_BLOCKS 256

typedef struct fr_stream fr_stream;
typedef struct fr_work fr_work;

// Copies and runs draw on separate pools of streams, since only a run's stream has scratch memory.
typedef enum fr_stream_use { FR_FOR_COPIES, FR_FOR_RUNS, FR_STREAM_USES } fr_stream_use;

typedef struct fr_idle_block {
    void *memory;
    size_t bytes;
    bool lent; // the user has seen it, and may have work queued on it
} fr_idle_block;

// Its tensors keep it alive, so it may outlive the session that opened the device.
struct fr_space {
    atomic_int references;
    ferrule_driver driver;
    void *context;
    const void *domain; // spaces of one domain can use each other's memory
    size_t max_bytes;   // of one allocation
    fr_claim process;   // a driver does not survive a fork

    fr_monitor monitor;                      // guards the rest
    fr_stream *idle_streams[FR_STREAM_USES]; // the last used comes first
    uint64_t clock;                          // counts the streams that runs gave back
    fr_work *queued;                         // the oldest first
    uint64_t work_count;                     // ever queued
    fr_idle_block idle[FR_MOST_IDLE_BLOCKS]; // the oldest first
    size_t idle_count, idle_bytes;
    char name[]; // the device's
};

// As ferrule_device_set_driver, with a full-sized driver.
fr_status fr_space_create(const char *name, const ferrule_driver *driver, void *context, const void *domain,
                          size_t max_bytes, fr_space **space);
void fr_space_release(fr_space *space);
// An error in a process that was forked after the device was opened.
fr_status fr_space_check_process(const fr_space *space);
// Memory straight from the driver. If there is none, it trims the space and tries again.
fr_status fr_space_allocate(fr_space *space, size_t bytes, void **memory);
// Waits for queued work, and frees all that is only kept for reuse.
void fr_space_trim(fr_space *space);
fr_status fr_space_synchronize_user(const fr_space *space);

// Wherever a space is taken, NULL is the host's memory.
static inline bool fr_spaces_share(const fr_space *a, const fr_space *b) {
    return a == b || (a && b && a->domain == b->domain);
}

static inline bool fr_value_is_in(const ferrule_value *value, const fr_space *space) {
    return fr_spaces_share(value->place.space, space);
}

// Whether the user can reach its device memory, and so may have queued work on it at any time.
static inline bool fr_value_is_shared(const ferrule_value *value) {
    return value->place.space && (value->lent || value->borrowed);
}

// As fr_value_create.
fr_status fr_value_create_in(fr_space *space, ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value);
// A tensor over memory that belongs to someone else, as ferrule_tensor_wrap makes.
fr_status fr_value_wrap_place(fr_place place, ferrule_dtype dtype, const fr_shape *shape, void (*release)(void *),
                              void *context, ferrule_value **value);
// Copies between tensors of numbers that have one size, wherever they are. The copy is over when it returns.
fr_status fr_value_transfer(ferrule_value *target, const ferrule_value *source);
// A new tensor with the elements of `source`, which is a tensor of numbers.
fr_status fr_value_copy_to(fr_space *space, const ferrule_value *source, ferrule_value **copy);
// The same for a weight, which lasts too long to gain from the pool, and so takes no more memory than it needs.
fr_status fr_value_upload_weight(fr_space *space, const ferrule_value *source, ferrule_value **copy);
// Unless the value is there already, swaps the caller's reference for one to a copy. A failure changes nothing.
fr_status fr_value_move_to(fr_space *space, ferrule_value **value);

#endif
