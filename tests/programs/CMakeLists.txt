# Programs as their distributions compiled them, unmodified, on every device.
set(devices ib)

# Names the test after the command: programs.ib.system.rping-q
function(add_program_test origin)
	string(JOIN "" name ${ARGN})
	foreach(device IN LISTS devices)
		add_test(NAME programs.${device}.${origin}.${name} COMMAND
			${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${device} ${origin} ${ARGN})
		set_tests_properties(programs.${device}.${origin}.${name} PROPERTIES
			ENVIRONMENT PEERS=${PEERS})
	endforeach()
endfunction()

set(origins system)
if(PEERS AND EXISTS ${PEERS}/bin/rping)
	list(APPEND origins peers)
endif()
foreach(origin IN LISTS origins)
	add_program_test(${origin} ibv_devices)
	add_program_test(${origin} ibv_devinfo -v)
	add_program_test(${origin} ibv_rc_pingpong)
	add_program_test(${origin} ibv_rc_pingpong -e)
	add_program_test(${origin} rping)
	add_program_test(${origin} rping -q)
	add_program_test(${origin} rping -P)
	add_program_test(${origin} ucmatose)
	add_program_test(${origin} ucmatose -m)
	add_program_test(${origin} rdma_server)
endforeach()

# Every flag that perftest itself accepts for the program. It spends a fifth of a second on
# calibration for each result, so the sanitizers' builds leave out the 23 sizes of -a.
foreach(verb send write read atomic)
	foreach(figure lat bw)
		set(flags -R)
		if(figure STREQUAL bw)
			list(APPEND flags -b -q4)
		endif()
		if(NOT verb STREQUAL write)
			list(APPEND flags -e)
		endif()
		add_program_test(system ib_${verb}_${figure})
		foreach(flag IN LISTS flags)
			add_program_test(system ib_${verb}_${figure} ${flag})
		endforeach()
		if(figure STREQUAL bw)
			add_program_test(system ib_${verb}_${figure} ${flags})
		endif()
		if(NOT verb STREQUAL atomic AND NOT SANITIZE)
			add_program_test(system ib_${verb}_${figure} -a)
		endif()
	endforeach()
endforeach()

# Where Ubuntu's defaults would take away the short cut into the peer's memory.
add_program_test(forbidden ib_write_lat)
add_program_test(forbidden ib_write_bw)
add_program_test(forbidden rping)

# iWARP has no datagrams.
list(REMOVE_ITEM devices iwarp)
add_program_test(system udaddy)

include(middleware.cmake)
