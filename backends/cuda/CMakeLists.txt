# Needs the headers of CUDA 12 or later and of cuDNN 9, but no library. Without them the backend only says why it is
# unavailable.
set(roots ${PROJECT_SOURCE_DIR}/.deps/cuda $ENV{CUDA_HOME} $ENV{CONDA_PREFIX} /usr/local/cuda)
set(folders include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include targets/sbsa-linux/include)
find_path(CUDA_INCLUDE_DIR cublasLt.h HINTS ${roots} PATH_SUFFIXES ${folders})
find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${roots} PATH_SUFFIXES ${folders})
if(NOT CUDA_INCLUDE_DIR OR NOT CUDNN_INCLUDE_DIR OR NOT EXISTS ${CUDA_INCLUDE_DIR}/nvrtc.h)
  message(STATUS "The headers of CUDA and cuDNN 9 were not found, so the cuda backend is left out")
  target_sources(ferrule_objects PRIVATE absent.c)
  return()
endif()

set(sources api.c backend.c context.c convolution.c gemm.c kernel.c settings.c stream.c)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
target_sources(ferrule_objects PRIVATE ${sources})
set_source_files_properties(${sources} TARGET_DIRECTORY ferrule_objects
                            PROPERTIES COMPILE_OPTIONS "-isystem${CUDA_INCLUDE_DIR};-isystem${CUDNN_INCLUDE_DIR}")

if(FERRULE_BUILD_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/doubles/cuda double)
endif()
