# Each example is also a project of its own, which builds against an installed Ferrule.
if(NOT SKBUILD)
  add_library(ferrule::ferrule ALIAS ferrule)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  add_subdirectory(digits)
  add_subdirectory(generate)
  add_subdirectory(plugin)
endif()
