cmake_minimum_required(VERSION 3.20)
project(ferrule VERSION 0.1.0 LANGUAGES C)

option(FERRULE_WERROR "Treat compiler warnings as errors" OFF)
option(FERRULE_BUILD_TESTS "Build the C tests" OFF)
set(FERRULE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes
                    -Wno-missing-field-initializers -fno-math-errno)
if(FERRULE_WERROR)
  add_compile_options(-Werror)
endif()
if(FERRULE_SANITIZE)
  add_compile_options(-fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${FERRULE_SANITIZE})
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)

# The library's objects, which the shared and the static library are both made of.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
add_library(ferrule_objects OBJECT ${core_sources})
target_include_directories(ferrule_objects PUBLIC include src backends PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(ferrule_objects PUBLIC PkgConfig::CJSON)

# Stored weights and engines are valid only for the source text that made them.
file(GLOB_RECURSE digested_sources CONFIGURE_DEPENDS src/*.[ch] backends/*.[ch] backends/*.inc)
set(digest_header ${PROJECT_BINARY_DIR}/generated/source_digest.h)
add_custom_command(OUTPUT ${digest_header} DEPENDS ${digested_sources}
                   COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${digest_header}
                           -P ${PROJECT_SOURCE_DIR}/cmake/source_digest.cmake)
target_sources(ferrule_objects PRIVATE ${digest_header})
set_source_files_properties(src/cache/identity.c PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)

# Each backend's folder adds its own sources to ferrule_objects, or objects to FERRULE_EXTRA_OBJECTS.
file(GLOB backend_lists CONFIGURE_DEPENDS backends/*/CMakeLists.txt)
foreach(list_file ${backend_lists})
  get_filename_component(folder ${list_file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

get_property(extra_objects GLOBAL PROPERTY FERRULE_EXTRA_OBJECTS)
add_library(ferrule SHARED $<TARGET_OBJECTS:ferrule_objects> ${extra_objects})
add_library(ferrule_static STATIC $<TARGET_OBJECTS:ferrule_objects> ${extra_objects})
set_target_properties(ferrule PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set_target_properties(ferrule_static PROPERTIES OUTPUT_NAME ferrule)
foreach(library ferrule ferrule_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:PkgConfig::CJSON> $<INSTALL_INTERFACE:cjson>
                                           Threads::Threads m ${CMAKE_DL_LIBS})
endforeach()

foreach(folder cli python integrations/onnxruntime examples)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()

if(SKBUILD)
  include(cmake/wheel.cmake)
else()
  include(cmake/install.cmake)
endif()

# Each tests/c/test_*.c is one cmocka program, which may use the library's inner headers.
if(FERRULE_BUILD_TESTS)
  enable_testing()
  pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/c/test_*.c)
  file(GLOB support_sources CONFIGURE_DEPENDS tests/c/support/*.c)
  add_library(test_support STATIC ${support_sources})
  target_include_directories(test_support PUBLIC src backends tests/c)
  target_compile_definitions(test_support PUBLIC SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(test_support PUBLIC ferrule_static PkgConfig::CMOCKA PkgConfig::CJSON m)
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE test_support)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT FERRULE_CACHE_DIR=)
  endforeach()
endif()
