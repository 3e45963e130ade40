# These start shells and other system programs, which not every sanitizer can be preloaded into.
if(NOT SANITIZE STREQUAL thread)
	add_test(NAME cli COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR})
endif()
