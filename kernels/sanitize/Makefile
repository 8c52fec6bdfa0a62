# Runs each driver in this folder against the CPU kernels, under ASan and UBSan. Needs no Python or JAX.
BUILD ?= ../../build/sanitize
SANITIZERS ?= address,undefined
FLAGS := -std=c++17 -O1 -g1 -pthread -ffp-contract=off -fsanitize=$(SANITIZERS) -fno-sanitize-recover=all

KERNELS := $(filter-out %handler.cc,$(wildcard ../cpu/*.cc))
ifeq ($(findstring x86_64,$(shell $(CXX) -dumpmachine)),)
KERNELS := $(filter-out %_avx2.cc %_avx512.cc,$(KERNELS))
endif
DRIVERS := $(patsubst %.cc,$(BUILD)/%,$(wildcard *.cc))

.PHONY: run
run: $(DRIVERS)
	set -e; for driver in $^; do $$driver; done

$(DRIVERS): %: %.o $(KERNELS:../cpu/%.cc=$(BUILD)/%.o)
	$(CXX) $(FLAGS) $^ -o $@

$(BUILD)/%_avx2.o: FLAGS += -mavx2 -mf16c
$(BUILD)/%_avx512.o: FLAGS += -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c

vpath %.cc ../cpu
$(BUILD)/%.o: %.cc
	@mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -MMD -c $< -o $@

-include $(wildcard $(BUILD)/*.d)
