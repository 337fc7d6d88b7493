# Needs nothing of OpenVINO's to build: see api.h.
target_sources(ferrule_objects PRIVATE api.c backend.c build.c constants.c converters.c inputs.c model.c run.c)
