# Names the test after its arguments: middleware.ib.system.fio.write
function(add_middleware_test device origin)
	string(JOIN "." name middleware ${device} ${origin} ${ARGN})
	add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/middleware
		${PROJECT_BINARY_DIR} ${device} ${origin} ${ARGN})
	set_tests_properties(${name} PROPERTIES ENVIRONMENT PEERS=${PEERS} SKIP_RETURN_CODE 77)
endfunction()

# What follows is mostly other people's code, which the sanitizers would only slow.
if(SANITIZE)
	return()
endif()

find_package(MPI REQUIRED COMPONENTS C)
add_executable(mpi-job mpi_job.c)
target_link_libraries(mpi-job PRIVATE MPI::MPI_C)

add_middleware_test(ib system qperf rc_bw ud_lat)
add_middleware_test(ib system qperf rc_rdma_write_poll_lat ver_rc_fetch_add)
foreach(verb write read send)
	add_middleware_test(ib system fio ${verb})
endforeach()
add_middleware_test(ib system iser)
add_middleware_test(ib system fi_pingpong msg)
add_middleware_test(ib system fi_pingpong rdm)
foreach(origin IN LISTS origins)
	foreach(transport rc_verbs ud_verbs)
		add_middleware_test(ib ${origin} ucx_perftest ${transport} tag_lat 8)
		add_middleware_test(ib ${origin} ucx_perftest ${transport} tag_bw 300000)
	endforeach()
	add_middleware_test(ib ${origin} ucx_perftest rc_verbs ucp_put_bw 4096)
	add_middleware_test(ib ${origin} ucx_perftest rc_verbs ucp_fadd 8)
endforeach()
add_middleware_test(ib system mpi)
