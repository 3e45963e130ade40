# Aids that the tests and the benchmarks share.
add_executable(forbid-process-vm forbid_process_vm.c)
add_library(announce-listen MODULE announce_listen.c)
add_executable(mangle-roce mangle_roce.c)
