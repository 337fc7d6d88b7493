# Needs OpenCL's headers, but no library. Without them the backend only says why it is unavailable.
find_path(OPENCL_INCLUDE_DIR CL/cl.h)
if(OPENCL_INCLUDE_DIR)
  target_sources(ferrule_objects PRIVATE api.c backend.c context.c gemm.c kernel.c stream.c)
  target_include_directories(ferrule_objects SYSTEM PRIVATE ${OPENCL_INCLUDE_DIR})
else()
  message(STATUS "OpenCL's headers were not found, so the opencl backend is left out")
  target_sources(ferrule_objects PRIVATE absent.c)
endif()
