# Writes OUTPUT, a header with a digest of the library's source text under ROOT. The disk tier and bundles use it to
# tell which build their prepared weights are for. Run with cmake -P.
file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/src/*.[ch] ${ROOT}/backends/*.[ch] ${ROOT}/backends/*.inc)
set(digests "")
foreach(file ${files})
  file(SHA1 ${ROOT}/${file} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA1 digest "${digests}")
file(WRITE ${OUTPUT} "#define FR_SOURCE_DIGEST \"${digest}\"\n")
