# Needs nothing of OpenVINO's to build: see api.h.
include(../vendor/target.cmake)
fr_add_public_backend(openvino api.c backend.c constants.c converters.c engine.c model.c run.c)
