foreach(program rings misuse)
	add_executable(connectx_${program} ${program}.c raw.c)
	target_link_libraries(connectx_${program} PRIVATE harness mlx4)
endforeach()

foreach(device ib iwarp roce)
	add_device_test(connectx.${device} ${device} $<TARGET_FILE:connectx_rings>)
	add_device_test(connectx.${device}.chaos ${device} $<TARGET_FILE:connectx_rings>)
	set_test_variables(connectx.${device}.chaos VERBENA_CHAOS=5)
	add_test_for_device(connectx.${device}.rules ${device} ${CMAKE_CURRENT_SOURCE_DIR}/rules
		${PROJECT_BINARY_DIR} ${device})
endforeach()
