# Programs as their distributions compiled them, unmodified. The other devices run them from their
# own folders.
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

foreach(program ib_send_bw ib_write_lat ib_read_bw ib_atomic_bw)
	add_program_test(connectx ${program} -R)
endforeach()
add_program_test(system ib_send_bw -R --use-srq)

# Where Ubuntu's defaults would take away the short cut into the peer's memory.
add_program_test(forbidden ib_write_lat)
add_program_test(forbidden ib_write_bw)
add_program_test(forbidden rping)

# Under --check.
foreach(program ibv_rc_pingpong rping ib_write_bw)
	add_program_test(checked ${program})
endforeach()

add_program_test(system udaddy)
foreach(origin IN LISTS origins)
	foreach(kind uc ud srq xsrq)
		add_program_test(${origin} ibv_${kind}_pingpong)
	endforeach()
endforeach()
# The ibv_wr_* calls, timestamps, implicit paging on demand with prefetch, and device memory.
add_program_test(system ibv_rc_pingpong -N -t -o -O -P)
add_program_test(system ibv_rc_pingpong -j)
foreach(figure lat bw)
	foreach(flag -cUC -cUD -cXRC --use-srq)
		add_program_test(system ib_send_${figure} ${flag})
	endforeach()
endforeach()
add_program_test(system ib_write_bw -cUC)
add_program_test(system ib_write_lat -cXRC)
add_program_test(system ib_read_bw -cXRC --odp)
add_program_test(connectx ib_send_lat -cUD)
add_program_test(connectx ib_send_bw -cXRC)

# rdma-core's own suite.
if(NOT SANITIZE)
	set(pyverbs ${CMAKE_CURRENT_SOURCE_DIR}/pyverbs ${PROJECT_BINARY_DIR})
	add_test(NAME pyverbs.ib COMMAND ${pyverbs} ib 125)
	add_isolated_test(pyverbs.roce ${pyverbs} roce 125)
endif()

include(middleware.cmake)
