# Verbena::verbena   the command, as in add_test(NAME t COMMAND Verbena::verbena run $<TARGET_FILE:t>)
# Verbena::cq        libverbena-cq, with the system's libibverbs and librdmacm
if(NOT TARGET Verbena::verbena)
	get_filename_component(_verbena_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

	add_executable(Verbena::verbena IMPORTED)
	set_target_properties(Verbena::verbena PROPERTIES
		IMPORTED_LOCATION "${_verbena_prefix}/bin/verbena")

	add_library(Verbena::cq SHARED IMPORTED)
	set_target_properties(Verbena::cq PROPERTIES
		IMPORTED_LOCATION "${_verbena_prefix}/lib/libverbena-cq.so.0"
		INTERFACE_INCLUDE_DIRECTORIES "${_verbena_prefix}/include"
		INTERFACE_LINK_LIBRARIES "rdmacm;ibverbs")
	unset(_verbena_prefix)
endif()
