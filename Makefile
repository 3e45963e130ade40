# make                  build the command and its libraries
# make tests            build the tests too
# make test [ONLY=re]   run the tests, or those whose names match
#
# SANITIZE=address or SANITIZE=thread builds in a folder of its own. WERROR=ON fails on warnings.

BUILD := build$(if $(SANITIZE),-$(SANITIZE))
JOBS := $(shell nproc)
WERROR := OFF
CONFIGURE = cmake -S . -B $(BUILD) --log-level=WARNING -DSANITIZE=$(SANITIZE) -DWERROR=$(WERROR)
MAKEFLAGS += --no-print-directory

.PHONY: all tests test clean

all:
	@$(CONFIGURE) -DBUILD_TESTING=OFF
	@cmake --build $(BUILD) -j $(JOBS)

tests:
	@$(CONFIGURE) -DBUILD_TESTING=ON
	@cmake --build $(BUILD) -j $(JOBS)

test: tests
	ctest --test-dir $(BUILD) --output-on-failure --timeout 120 $(if $(ONLY),-R '$(ONLY)')

clean:
	rm -rf build build-address build-thread
