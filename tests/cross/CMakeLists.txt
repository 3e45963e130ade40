# What `make cross` builds: the command, the libraries, and the tests that an emulator can run.
add_library(preadv2 MODULE preadv2.c)
get_directory_property(targets DIRECTORY ${PROJECT_SOURCE_DIR}/src BUILDSYSTEM_TARGETS)
list(APPEND targets preadv2 link_plain iwarp_codec roce_codec cq_faulty cq_polling cq_moderation
	cq_lock)
foreach(suite unit conformance)
	file(GLOB sources CONFIGURE_DEPENDS ../${suite}/*.c)
	list(TRANSFORM sources REPLACE "^.*/([^/]*)\\.c$" "${suite}_\\1")
	list(APPEND targets ${sources})
endforeach()
add_custom_target(emulated)
add_dependencies(emulated ${targets})

# The guard works otherwise than on x86-64. These are the cases of it that need no exec.
if(CMAKE_CROSSCOMPILING)
	add_device_test(cross.guard ib $<TARGET_FILE:conformance_unmapped> "lost_memory*")
endif()
