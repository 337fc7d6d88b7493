# What `cuda` and `opencl` share. It needs nothing of theirs to build.
file(GLOB sources CONFIGURE_DEPENDS *.c converters/*.c)
target_sources(ferrule_objects PRIVATE ${sources})
