# Needs nothing of ONNX Runtime's to build: see ../vendor/onnxruntime_api.h.
include(../vendor/target.cmake)
fr_add_public_backend(onnxruntime api.c backend.c converters.c imports.c options.c probe.c session.c values.c)

# The test double is built on the real headers, so that it does not share a mistake with our declarations.
if(FERRULE_BUILD_TESTS)
  find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h
            HINTS ${PROJECT_SOURCE_DIR}/.deps/onnxruntime/include $ENV{CONDA_PREFIX}/include
            PATH_SUFFIXES onnxruntime onnxruntime/core/session)
endif()
if(FERRULE_BUILD_TESTS AND ONNXRUNTIME_INCLUDE_DIR)
  add_library(onnxruntime_double MODULE ${PROJECT_SOURCE_DIR}/tests/doubles/onnxruntime.c)
  target_include_directories(onnxruntime_double SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
  target_link_libraries(onnxruntime_double PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(onnxruntime_double PRIVATE LINKER:-z,relro,-z,now) # its imports are read-only, as the real ones are
endif()
