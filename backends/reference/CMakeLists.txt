target_sources(ferrule_objects PRIVATE reference.c)
