# Builds against an installed Ferrule: cmake -S examples/generate -B build-generate -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.20)
project(ferrule_example_generate LANGUAGES C)

if(NOT TARGET ferrule::ferrule)
  find_package(ferrule 0.1 REQUIRED)
endif()

add_executable(continue_tokens continue_tokens.c)
target_link_libraries(continue_tokens PRIVATE ferrule::ferrule)
