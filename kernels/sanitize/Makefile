# Runs each driver in this folder against the CPU kernels, under ASan and UBSan. Needs no Python or JAX.
BUILD ?= ../../build/sanitize
SANITIZERS ?= address,undefined
OPTIMIZE ?= -Og -g1
# Runs a driver that was compiled for another processor.
EMULATOR ?=
FLAGS := -std=c++17 $(OPTIMIZE) -pthread -ffp-contract=off -I../cpu
ifneq ($(SANITIZERS),)
FLAGS += -fsanitize=$(SANITIZERS) -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope
endif

KERNELS := $(patsubst ../cpu/%.cc,$(BUILD)/%.o,$(wildcard ../cpu/*/*.cc))
ifneq ($(findstring x86_64,$(shell $(CXX) -dumpmachine)),)
LOOPS := $(filter %loops.o,$(KERNELS))
KERNELS += $(LOOPS:.o=.avx2.o) $(LOOPS:.o=.avx512.o)
endif
DRIVERS := $(wildcard *.cc)

.PHONY: run digests
.SECONDARY:
.DELETE_ON_ERROR:
run: $(DRIVERS:%.cc=run-%)

run-%: $(BUILD)/%.driver
	$(EMULATOR) $<

# A line for each result, to compare with another processor's.
digests: $(DRIVERS:%.cc=$(BUILD)/%.digests)

$(BUILD)/%.digests: $(BUILD)/%.driver
	JGATHER_PRINT_DIGESTS=1 $(EMULATOR) $< >$@

$(BUILD)/%.driver: $(BUILD)/%.o $(KERNELS)
	@$(CXX) $(FLAGS) $^ -o $@

COMPILE = @echo compiling $@ && mkdir -p $(@D) && $(CXX) $(FLAGS) -MMD -c $< -o $@

vpath %.cc ../cpu
$(BUILD)/%.avx2.o: %.cc
	$(COMPILE) -DJGATHER_AVX2 -mavx2 -mf16c -mfma
$(BUILD)/%.avx512.o: %.cc
	$(COMPILE) -DJGATHER_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c
$(BUILD)/%.o: %.cc
	$(COMPILE)

-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d)
