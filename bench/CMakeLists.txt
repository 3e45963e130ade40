add_executable(bench-cq cq.c)
target_link_libraries(bench-cq PRIVATE verbena-cq)
