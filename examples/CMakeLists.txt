# They link against the system's verbs, like any program of a user's.
foreach(name echo teardown)
	add_executable(example_${name} ${name}.c)
	target_link_libraries(example_${name} PRIVATE verbena-cq)
	set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name} BUILD_RPATH_USE_ORIGIN ON)
endforeach()
