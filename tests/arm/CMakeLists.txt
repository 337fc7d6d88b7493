# The layers under the runtime, with the cpu and reference backends: what can be cross-built with no library for the
# target but libc. See scripts/test-arm.sh.
cmake_minimum_required(VERSION 3.20)
project(ferrule_arm_test LANGUAGES C)
get_filename_component(PROJECT_SOURCE_DIR ../.. ABSOLUTE)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -Werror -fno-math-errno)

# xxHash is all in its header, which is copied so that the build machine's other headers stay out of sight.
find_path(XXHASH_INCLUDE_DIR xxhash.h PATHS /usr/include /usr/local/include REQUIRED)
configure_file(${XXHASH_INCLUDE_DIR}/xxhash.h borrowed/xxhash.h COPYONLY)

# There is no PCRE2 for the target, and `compare` matches no pattern, so each function that pattern.c calls is a trap.
find_path(PCRE2_INCLUDE_DIR pcre2.h PATHS /usr/include /usr/local/include REQUIRED)
configure_file(${PCRE2_INCLUDE_DIR}/pcre2.h borrowed/pcre2.h COPYONLY)
file(READ ${PROJECT_SOURCE_DIR}/src/ops/pattern.c pattern_source)
string(REGEX MATCHALL "pcre2_[a-z_]+\\(" traps "${pattern_source}")
list(REMOVE_DUPLICATES traps)
string(REGEX REPLACE "([a-z0-9_]+)\\(;?" "void \\1_8(void) { __builtin_trap(); }\n" traps "${traps}")
file(CONFIGURE OUTPUT pcre2_traps.c CONTENT "${traps}")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*.c)
list(FILTER sources INCLUDE REGEX "/src/((base|graph|ops|passes|rewrites|padding|pipeline|backend)/|onnx/encoder)")
list(FILTER sources EXCLUDE REGEX "/(json|json_numbers|builtin)\\.c$")
include(../../cmake/generated.cmake)
add_library(ferrule_objects STATIC ${sources})
add_dependencies(ferrule_objects opcode_list)
target_include_directories(ferrule_objects PUBLIC ../../include ../../src ../../backends
                           PRIVATE ${PROJECT_BINARY_DIR}/borrowed)
add_subdirectory(../../backends/cpu cpu)
add_subdirectory(../../backends/reference reference)
target_compile_options(cpu_kernels_neon PRIVATE -O2)
# Unoptimised, the inlined copies would take the compiler minutes and gigabytes.
target_compile_definitions(cpu_kernels_portable PRIVATE CPU_BUILD_COMPACT)

get_property(kernels GLOBAL PROPERTY FERRULE_EXTRA_OBJECTS)
add_executable(compare compare.c layers.c operators.c ${PROJECT_BINARY_DIR}/pcre2_traps.c ${kernels})
target_link_libraries(compare PRIVATE ferrule_objects m pthread ${CMAKE_DL_LIBS})
