# make                  build the command and its libraries
# make demo             run perftest on Verbena and print a short table
# make test [ONLY=re]   run the tests, or those whose names match; `make tests` only builds them
# make chaos [SEEDS="1 2 3"]   run the tests that use a device under each seed
# make lossy            run the conformance tests on roce while packets are lost and reordered
# make soak [ONLY=re]   run the long tests of faults and scale, one at a time
# make fuzz [SECONDS=600] [ONLY=re]   run each fuzzer for that much CPU time; soak does too
# make link             run the conformance tests on the example link driver, and on the plainest
# make cross            build for arm64 and s390x, and run tests under qemu-user; needs Debian
# make bench [ONLY=re] [PAIRS=n]   measure, beside UCX
# make interop [ONLY=re]   as root, run against Linux's own drivers in a virtual machine
# make bench-siw, make bench-rxe   as root, measure beside that Linux driver in a virtual machine
# make lint             run the linters
# make install [PREFIX=dir]   install a tree that can be moved
# make package          leave a .deb and a tarball in build/dist
#
# Plain `make` installs nothing. The others install the Debian or Ubuntu packages that they lack.
# SANITIZE=address or SANITIZE=thread builds in a folder of its own. WERROR=ON fails on warnings.
# PEERS names a prefix with a newer rdma-core and UCX, which tests and benchmarks use if it exists.

BUILD := build$(if $(SANITIZE),-$(SANITIZE))
JOBS := $(shell nproc)
WERROR := OFF
PREFIX := /usr/local
PAIRS := 5
SEEDS := 1 2 3
SECONDS := 600
PEERS ?= $(CURDIR)/.peers
export PREFIX ONLY PAIRS PEERS
MAKEFLAGS += --no-print-directory

BUILD_PACKAGES := gcc libc6-dev cmake libbsd-dev libisal-dev libibverbs-dev librdmacm-dev \
	libdw-dev libjansson-dev libncurses-dev
TEST_PACKAGES := libcmocka-dev libpcap-dev ibverbs-utils ibverbs-providers rdmacm-utils perftest \
	pkg-config spin valgrind iproute2 jq tmux tshark
MIDDLEWARE_PACKAGES := qperf fio libiscsi-bin libfabric-bin ucx-utils openmpi-bin \
	libopenmpi-dev python3-pyverbs
PACKAGING_PACKAGES := dpkg-dev file libisal2 pkg-config
FUZZ_PACKAGES := clang libclang-rt-dev llvm
CROSS_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-s390x-linux-gnu \
	libc6-dev-s390x-cross qemu-user iproute2
LINT_PACKAGES := clang-format clang-tidy shellcheck git

install = @tools/install-packages $(BUILD_PACKAGES) $(1)
configure = @cmake -S . -B $(BUILD) --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF \
	-DCMAKE_TARGET_MESSAGES=OFF -DSANITIZE=$(SANITIZE) -DWERROR=$(WERROR) -DPEERS="$$PEERS" $(1) \
	>/dev/null
compile = @echo "Building in $(BUILD)" && cmake --build $(BUILD) -j $(JOBS)
ctest = ctest --test-dir $(BUILD) --output-on-failure --no-tests=error --timeout 120 -j $(JOBS)

.PHONY: all demo tests test lossy link cross soak fuzz chaos peers bench bench-siw bench-rxe interop lint install package clean

all:
	$(call configure,-DBUILD_TESTING=OFF)
	$(compile)

demo:
	$(call install,perftest)
	@$(MAKE) all
	@bench/demo $(BUILD)

tests:
	$(call install,$(TEST_PACKAGES) $(if $(SANITIZE),,$(MIDDLEWARE_PACKAGES) $(PACKAGING_PACKAGES)))
	$(if $(SANITIZE),,@tools/unpack-package "$(CURDIR)/$(BUILD)/packages" tgt)
	$(if $(SANITIZE),,@tools/unpack-package "$(CURDIR)/$(BUILD)/packages" python3-pyverbs)
	$(call configure,-DBUILD_TESTING=ON)
	$(compile)

test: tests
	@$(ctest) -LE slow -R "$${ONLY:-.}"

lossy: tests
	@$(ctest) -R '^roce\.lossy\.'

soak: tests
	@$(ctest) -L soak -R "$${ONLY:-.}" --verbose
ifeq ($(SANITIZE)$(ONLY),)
	@$(MAKE) soak SANITIZE=thread ONLY=walk
	@$(MAKE) soak SANITIZE=address ONLY=walk
	@$(MAKE) fuzz
endif

fuzz: override SANITIZE := fuzzer
fuzz: override BUILD := build-fuzzer
fuzz:
	$(call install,$(TEST_PACKAGES) $(FUZZ_PACKAGES))
	$(call configure,-DBUILD_TESTING=ON -DCMAKE_C_COMPILER=clang)
	$(compile) --target fuzz
	@tests/fuzz/run $(BUILD) "$(SECONDS)"

link: tests
	@$(ctest) -R '^link\.'

cross:
	$(call install,$(CROSS_PACKAGES))
	@WERROR=$(WERROR) tests/cross/run build-cross aarch64 arm64
	@WERROR=$(WERROR) tests/cross/run build-cross s390x s390x

chaos: tests
	@for seed in $(SEEDS); do \
		VERBENA_CHAOS=$$seed $(ctest) -R '^(conformance|programs|middleware|cq)\.(ib|iwarp|roce)\.' \
			-E 'ib_send_lat.*-e|\.(iser|mckey)$$' || exit; \
	done

peers:
	@tools/install-peers "$$PEERS"

bench: peers
	$(call install,perftest ibverbs-utils ucx-utils iproute2 openmpi-bin libopenmpi-dev)
	@$(MAKE) all
	@bench/run $(BUILD)

interop:
	$(call install)
	@$(MAKE) all
	@tests/interop/run $(BUILD)

bench-siw bench-rxe:
	$(call install)
	@$(MAKE) all
	@bench/$(@:bench-%=%) $(BUILD)

lint: tests
	$(call install,$(LINT_PACKAGES))
	@tools/lint $(BUILD)

install:
	$(call install)
	@$(MAKE) all
	@case $$PREFIX in "~/"*) PREFIX=$$HOME/$${PREFIX#??} ;; esac; \
		cmake --install $(BUILD) --prefix "$$PREFIX" >/dev/null && echo "Installed in $$PREFIX"

package:
	$(call install,$(PACKAGING_PACKAGES))
	@$(MAKE) all
	@cpack --config $(BUILD)/CPackConfig.cmake

clean:
	rm -rf build build-cross build-address build-thread build-fuzzer
