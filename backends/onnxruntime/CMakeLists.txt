# Needs ONNX Runtime's C headers, but not its library. Without them the backend only says why it is unavailable.
include(../vendor/target.cmake)
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
          HINTS ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/include $ENV{CONDA_PREFIX}/include
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT ONNXRUNTIME_INCLUDE_DIR)
  message(STATUS "ONNX Runtime's headers were not found, so the onnxruntime backend is left out")
  fr_add_public_backend(onnxruntime absent.c)
  return()
endif()

fr_add_public_backend(onnxruntime api.c backend.c converters.c imports.c options.c probe.c session.c values.c)
target_include_directories(onnxruntime_objects SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})

if(FERRULE_BUILD_TESTS)
  add_library(onnxruntime_double MODULE ${PROJECT_SOURCE_DIR}/tests/doubles/onnxruntime.c)
  target_include_directories(onnxruntime_double SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(onnxruntime_double PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(onnxruntime_double PRIVATE LINKER:-z,relro,-z,now) # its imports are read-only, as the real ones are
endif()
