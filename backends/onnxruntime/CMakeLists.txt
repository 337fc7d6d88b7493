# Needs ONNX Runtime's C headers, but not its library. Without them the backend only says why it is unavailable.
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          HINTS ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/include $ENV{CONDA_PREFIX}/include
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "ONNX Runtime's headers were not found, so the onnxruntime backend is left out")
  target_sources(ferrule_objects PRIVATE absent.c)
  return()
endif()

set(sources api.c backend.c converters.c opset.c options.c session.c trial.c values.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
target_sources(ferrule_objects PRIVATE ${sources})
set_source_files_properties(${sources} TARGET_DIRECTORY ferrule_objects
                            PROPERTIES COMPILE_OPTIONS "-isystem;${ONNXRUNTIME_INCLUDE_DIR}")

if(FERRULE_BUILD_TESTS)
  add_library(onnxruntime_double MODULE ${PROJECT_SOURCE_DIR}/tests/doubles/onnxruntime.c)
  target_include_directories(onnxruntime_double SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(onnxruntime_double PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(onnxruntime_double PRIVATE LINKER:-z,relro,-z,now) # its imports are read-only, as the real ones are
endif()
