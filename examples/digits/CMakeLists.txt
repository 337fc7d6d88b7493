# Builds against an installed Ferrule: cmake -S examples/digits -B build-digits -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.20)
project(ferrule_example_digits LANGUAGES C)

if(NOT TARGET ferrule::ferrule)
  find_package(ferrule 0.1 REQUIRED)
endif()

add_executable(classify classify.c)
target_link_libraries(classify PRIVATE ferrule::ferrule)
