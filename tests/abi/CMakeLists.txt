# The installed rdma-core, and a newer one under PEERS, define the ABI that we must match.
find_library(IBVERBS ibverbs REQUIRED)
cmake_path(GET IBVERBS PARENT_PATH system_libraries)
set(our_libraries ${PROJECT_BINARY_DIR}/lib/verbena)

add_executable(abi_calls calls.c)
target_link_libraries(abi_calls PRIVATE ${CMOCKA})
add_executable(abi_layout layout.c)

function(add_comparisons origin libraries)
	add_test(NAME abi.${origin}.calls COMMAND
		verbena run --fabric abi-${origin} $<TARGET_FILE:abi_calls> ${libraries})
	add_test(NAME abi.${origin}.exports COMMAND
		${CMAKE_CURRENT_SOURCE_DIR}/exports ${our_libraries} ${libraries})
endfunction()

add_comparisons(system ${system_libraries})

if(NOT SANITIZE)
	add_test(NAME abi.footprint COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/footprint ${our_libraries})
endif()

if(PEERS AND EXISTS ${PEERS}/include/infiniband/verbs.h)
	add_comparisons(peers ${PEERS}/lib)

	add_executable(abi_peers_layout layout.c)
	target_include_directories(abi_peers_layout SYSTEM PRIVATE ${PEERS}/include)
	add_test(NAME abi.peers.layout COMMAND bash -c "diff <(\"$0\") <(\"$1\")"
		$<TARGET_FILE:abi_layout> $<TARGET_FILE:abi_peers_layout>)

	file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/abi/*.c)
	add_test(NAME abi.peers.headers COMMAND ${CMAKE_C_COMPILER} -fsyntax-only -Wall -Werror
		-D_GNU_SOURCE -I ${PROJECT_SOURCE_DIR}/src -I ${PROJECT_SOURCE_DIR}/include
		-isystem ${PEERS}/include ${sources})
endif()
