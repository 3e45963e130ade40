add_executable(shim_files files.c)
target_link_libraries(shim_files PRIVATE ${CMOCKA} ibverbs)
add_test(NAME shim.files COMMAND
	verbena run --fabric shim --device ib=first,ib=second $<TARGET_FILE:shim_files>)
add_test(NAME shim.commands COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/commands $<TARGET_FILE:verbena>)
