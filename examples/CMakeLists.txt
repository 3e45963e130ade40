# They link against the system's verbs, like any program of a user's.
foreach(name echo teardown)
	add_executable(example_${name} ${name}.c)
	target_link_libraries(example_${name} PRIVATE verbena-cq)
	set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name} BUILD_RPATH_USE_ORIGIN ON)
endforeach()

add_executable(example_early_free early_free.c)
target_link_libraries(example_early_free PRIVATE rdmacm ibverbs pthread)
set_target_properties(example_early_free PROPERTIES OUTPUT_NAME early_free)

add_library(example_fifo_link MODULE fifo_link.c)
set_target_properties(example_fifo_link PROPERTIES PREFIX "" OUTPUT_NAME fifo_link)

add_executable(example_connectx connectx.c)
target_link_libraries(example_connectx PRIVATE mlx4 ibverbs)
set_target_properties(example_connectx PROPERTIES OUTPUT_NAME connectx)
