// What the fuzzers share. In them every checksum is zero, so that mutated files get past it to the code behind.
#ifndef TESTS_FUZZING_H
#define TESTS_FUZZING_H

#include "support/exercise.h"

#define SAMPLE_MODEL SOURCE_DIR "/examples/digits/digits.onnx"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

// Frees the status. An error must have a message, and must not be one that blames Ferrule itself.
bool succeeds(ferrule_status *status);
// For setting up: any error is fatal.
void require(ferrule_status *status);

// Ferrule's own backends, on one thread, with small limits on each run, and no disk tier.
ferrule_options *bounded_options(void);
// Asks for all that a session can say about itself.
void describe(ferrule_session *session);

// Where the fuzzer is to put seeds that only it can make; NULL if it is not asked to.
const char *seed_folder(void);
void for_each_file(const char *folder, const char *pattern, void (*visit)(const char *path));
void write_file(const char *folder, const char *name, const void *bytes, size_t size);

#endif
