# Builds against an installed Ferrule: cmake -S examples/plugin -B build-plugin -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.20)
project(ferrule_example_plugins LANGUAGES C)

if(NOT TARGET ferrule::ferrule)
  find_package(ferrule 0.1 REQUIRED)
endif()

foreach(name simple small_integers)
  add_library(${name} MODULE ${name}.c)
  target_link_libraries(${name} PRIVATE ferrule::ferrule)
  set_target_properties(${name} PROPERTIES C_VISIBILITY_PRESET hidden)
endforeach()
