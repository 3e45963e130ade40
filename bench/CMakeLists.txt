add_executable(bench-cq cq.c)
target_link_libraries(bench-cq PRIVATE verbena-cq)

add_executable(bench-verbs verbs.c)
target_link_libraries(bench-verbs PRIVATE ibverbs)
