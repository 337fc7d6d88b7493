// A session's options, resolved from arguments, the environment and defaults, and fixed for its life.
#ifndef FR_BASE_SETTINGS_H
#define FR_BASE_SETTINGS_H

#include "base/hash.h"
#include "base/memory.h"

typedef enum fr_compile_mode {
    FR_COMPILE_BACKGROUND,
    FR_COMPILE_STRICT,
    FR_COMPILE_LAZY,
    FR_COMPILE_FROZEN,
} fr_compile_mode;

// What outputs hold at masked positions.
typedef enum fr_padding_mode { FR_PADDING_COMPUTE, FR_PADDING_ZERO } fr_padding_mode;

typedef struct fr_setting {
    const char *name, *value;
} fr_setting;

typedef FR_LIST(const char *) fr_name_list;
typedef FR_LIST(fr_setting) fr_setting_list;

typedef struct fr_option fr_option;

typedef struct fr_option_value {
    const fr_option *option;
    int number;
} fr_option_value;

typedef struct fr_settings {
    fr_arena arena; // holds the strings and lists

    fr_name_list backends;                    // empty for the default order
    fr_setting_list backend_settings;         // "BACKEND.NAME" and its value
    FR_LIST(fr_option_value) backend_options; // see fr_backend_option
    fr_name_list plugins;
    const char *device;        // NULL if none was named
    fr_setting_list placement; // a glob of node names and its device
    int threads;               // at least 1
    const char *precision;
    bool flush_subnormals;
    fr_padding_mode padding;

    fr_name_list outputs; // empty for all of the model's
    int64_t min_segment_size;
    fr_name_list exclude_ops;
    bool require_full, allow_unsupported;

    fr_compile_mode compile_mode;
    int64_t compile_threshold;
    int64_t cache_bytes;
    const char *cache_dir;   // "" if the disk tier is off
    bool cache_dir_is_named; // by an argument or the environment, so it is not just the default
    int64_t cache_dir_bytes;

    int64_t run_bytes, run_ns; // 0 for no limit

    int64_t batch_split;        // 0 or 1 if off
    fr_name_list batch_devices; // empty unless a batch is spread over devices
    fr_setting_list batch_axes; // the name of an input or output, and its batch axis

    fr_setting_list portable; // the options that were set and that a bundle stores, by name
    fr_key key;               // of the options that enter cache keys, apart from `backend_settings`
} fr_settings;

#endif
