# What --check adds: wrappers of free and munmap for the program, and its supervising parent.
find_library(LIBDW dw REQUIRED)
find_library(JANSSON jansson REQUIRED)

add_runtime_library(vb_release libverbena-check.so ../../abi/check/memory.c)
target_link_libraries(vb_release PRIVATE vb_library)
add_preload_name(vb_release)

file(GLOB sources CONFIGURE_DEPENDS *.c ../../config/*.c)
add_executable(verbena-check ${sources} ../util.c ../../check/rules.c ../../os/mailbox.c
	../../chaos/rule.c ../../chaos/verbs.c ../json/text.c)
target_link_libraries(verbena-check PRIVATE ${LIBDW} ${JANSSON} -l:libstdc++.so.6)
set_target_properties(verbena-check PROPERTIES INSTALL_RPATH ""
	RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
add_dependencies(verbena verbena-check vb_release)
