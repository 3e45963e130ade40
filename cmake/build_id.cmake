# Writes to OUTPUT a header that defines VB_BUILD_ID, a hash of the C files under SOURCES.
file(GLOB_RECURSE files ${SOURCES}/*.c ${SOURCES}/*.h)
foreach(file IN LISTS files)
	file(SHA256 ${file} hash)
	string(APPEND hashes ${hash})
endforeach()
string(SHA256 id "${hashes}")
string(SUBSTRING ${id} 0 16 id)
file(WRITE ${OUTPUT} "#define VB_BUILD_ID \"${id}\"\n")
