add_library(bench-pair STATIC pair.c)
target_link_libraries(bench-pair PUBLIC ibverbs rdmacm)

add_executable(bench-cq cq.c)
target_link_libraries(bench-cq PRIVATE bench-pair verbena-cq)

add_executable(bench-verbs verbs.c)
target_link_libraries(bench-verbs PRIVATE bench-pair mlx4)

add_executable(bench-board board/bare.c board/main.c board/verbs.c)
target_link_libraries(bench-board PRIVATE bench-pair)

add_executable(bench-scale scale/crowd.c scale/scale.c)
target_link_libraries(bench-scale PRIVATE bench-pair)
