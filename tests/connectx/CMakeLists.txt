foreach(program rings misuse)
	add_executable(connectx_${program} ${program}.c raw.c)
	target_link_libraries(connectx_${program} PRIVATE harness mlx4)
endforeach()

foreach(device ib iwarp roce)
	add_device_test(connectx.${device} ${device} $<TARGET_FILE:connectx_rings>)
	add_device_test(connectx.${device}.chaos ${device} $<TARGET_FILE:connectx_rings>)
	set_property(TEST connectx.${device}.chaos APPEND PROPERTY
		ENVIRONMENT_MODIFICATION VERBENA_CHAOS=set:5)
endforeach()

foreach(device ib iwarp roce)
	if(device STREQUAL roce)
		set(network ${PROJECT_SOURCE_DIR}/tools/isolate)
	endif()
	add_test(NAME connectx.${device}.rules COMMAND ${network} ${CMAKE_CURRENT_SOURCE_DIR}/rules
		${PROJECT_BINARY_DIR} ${device})
	set_tests_properties(connectx.${device}.rules PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
