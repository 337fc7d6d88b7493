// The lock, the counts, the violations and the objects.
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "double.h"

#define MOST_FUNCTIONS 128

typedef struct tally {
    char function[64];
    long calls[1 + DEVICE_COUNT]; // the first is for calls with no context
    int failure, failures_left;
} tally;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static tally tallies[MOST_FUNCTIONS];
static char violations[8192];
static const char *function_in_hand = "";
static object *objects;

static tally *tally_of(const char *function) {
    tally *entry = tallies;
    while (*entry->function && strcmp(entry->function, function) != 0) entry++;
    if (!*entry->function) snprintf(entry->function, sizeof entry->function, "%s", function);
    return entry;
}

int begin_call(const char *function) {
    pthread_mutex_lock(&lock);
    function_in_hand = function;
    tally *entry = tally_of(function);
    entry->calls[1 + current_device()]++;
    return entry->failures_left && entry->failures_left-- ? entry->failure : 0;
}

void end_call(const int *failure) {
    (void)failure;
    pthread_mutex_unlock(&lock);
}

bool violation(const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    size_t length = strlen(violations);
    snprintf(violations + length, sizeof violations - length, "%s: %s\n", function_in_hand, line);
    return false;
}

// ---- Objects ----

void *create_object(const char *kind, size_t size, int device) {
    object *created = calloc(1, size);
    if (!created) abort();
    *created = (object){objects, kind, device, true};
    return objects = created;
}

bool is_usable(const void *handle, const char *kind, int device) {
    const object *found = handle;
    if (!found || strcmp(found->kind, kind) != 0) return violation("%p is not a %s", handle, kind);
    if (!found->alive) return violation("the %s has been destroyed", kind);
    if (found->device == ANY_DEVICE || found->device == device) return true;
    return violation("a %s of device %d is used in the context of device %d", kind, found->device, device);
}

bool destroy_object(void *handle, const char *kind) {
    if (!is_usable(handle, kind, current_device())) return false;
    ((object *)handle)->alive = false;
    return true;
}

// ---- What the tests call ----

void double_reset(void) {
    pthread_mutex_lock(&lock);
    memset(tallies, 0, sizeof tallies);
    *violations = 0;
    for (int device = 0; device < DEVICE_COUNT; device++) double_limit_memory(device, 0);
    pthread_mutex_unlock(&lock);
}

const char *double_violations(void) {
    return violations;
}

// A name stands for its versions too: cuMemAlloc for cuMemAlloc_v2.
static bool is_named(const char *function, const char *name) {
    size_t length = strlen(name);
    return !length || (!strncmp(function, name, length) && (!function[length] || function[length] == '_'));
}

long double_calls(const char *function, int device) {
    long count = 0;
    pthread_mutex_lock(&lock);
    for (const tally *entry = tallies; *entry->function; entry++) {
        for (int i = 0; i <= DEVICE_COUNT && is_named(entry->function, function); i++)
            count += device == ANY_DEVICE || i == 1 + device ? entry->calls[i] : 0;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

long double_live(const char *kind) {
    long count = 0;
    pthread_mutex_lock(&lock);
    for (const object *each = objects; each; each = each->next) count += each->alive && is_named(each->kind, kind);
    pthread_mutex_unlock(&lock);
    return count;
}

void double_fail(const char *function, int code, int count) {
    pthread_mutex_lock(&lock);
    tally *entry = tally_of(function);
    entry->failure = code;
    entry->failures_left = count;
    pthread_mutex_unlock(&lock);
}
