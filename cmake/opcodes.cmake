# Writes OUTPUT, a header that numbers the operators. Each is found by its descriptor under ROOT/src/ops, so adding an
# operator changes no list. Run with cmake -P.
set(MS_domain com.microsoft)
set(ML_domain ai.onnx.ml)
set(PREVIEW_domain ai.onnx.preview)
set(INNER_domain ferrule)

file(GLOB_RECURSE files ${ROOT}/src/ops/*.c)
set(codes "")
foreach(file ${files})
  file(READ ${file} text)
  string(REGEX MATCHALL "\nFR_OPERATOR\\([ \n]*[A-Za-z0-9_]+" found "${text}")
  list(APPEND codes ${found})
endforeach()
list(TRANSFORM codes REPLACE ".*\\([ \n]*" "")
list(SORT codes)

set(names "")
set(rows "")
foreach(code ${codes})
  string(REGEX MATCH "^([A-Z]+_)?(.*)" whole ${code})
  string(APPEND names "#define FR_OP_NAME_${code} \"${CMAKE_MATCH_2} \"\n")
  string(APPEND rows " \\\n    X(${code}, \"${${CMAKE_MATCH_1}domain}\", \"${CMAKE_MATCH_2}\")")
endforeach()
# The file keeps its time unless it changes, since everything includes it.
file(WRITE ${OUTPUT}.new "${names}#define FR_FOR_EACH_OPCODE(X)${rows}\n")
configure_file(${OUTPUT}.new ${OUTPUT} COPYONLY)
