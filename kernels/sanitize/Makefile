# Runs each driver in this folder against the CPU kernels, by default under ASan and UBSan. Needs no Python or JAX.
BUILD ?= ../../build/sanitize
SANITIZERS ?= address,undefined
OPTIMIZE ?= -Og -g1
# Runs a driver that was compiled for another processor.
EMULATOR ?=
FLAGS := -std=c++17 $(OPTIMIZE) -pthread -ffp-contract=off -I../cpu
ifneq ($(SANITIZERS),)
FLAGS += -fsanitize=$(SANITIZERS)
endif
# Compiling the checks takes far longer than running them, so they are made small. ASan already catches what
# the checks that are turned off would, and it prints the stack when UBSan traps.
ifeq ($(SANITIZERS),address,undefined)
FLAGS += -fno-sanitize=null,object-size,vptr -fno-sanitize-address-use-after-scope
FLAGS += -fsanitize-undefined-trap-on-error --param asan-instrumentation-with-call-threshold=0
endif
export ASAN_OPTIONS ?= handle_sigill=1
export TSAN_OPTIONS ?= halt_on_error=1

KERNELS := $(patsubst ../cpu/%.cc,$(BUILD)/%.o,$(wildcard ../cpu/*/*.cc))
LOOPS := $(filter %loops.o,$(KERNELS))
# The instruction sets beyond the baseline that the drivers run, which are those of this processor.
NATIVE := $(shell $(CXX) -march=native -dM -E -x c++ /dev/null 2>/dev/null)
WIDER := $(if $(filter __AVX2__,$(NATIVE)),avx2) $(if $(filter __AVX512BW__,$(NATIVE)),avx512)
KERNELS += $(foreach set,$(WIDER),$(LOOPS:.o=.$(set).o))
# The loops of the other sets are named but never called.
LINK := -no-pie -Wl,--unresolved-symbols=ignore-in-object-files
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
	@$(CXX) $(FLAGS) $(LINK) $^ -o $@

COMPILE = @echo compiling $@ && mkdir -p $(@D) && $(CXX) $(FLAGS) -MMD -c $< -o $@

vpath %.cc ../cpu
$(BUILD)/%.avx2.o: %.cc
	$(COMPILE) -DJGATHER_AVX2 -mavx2 -mf16c -mfma
$(BUILD)/%.avx512.o: %.cc
	$(COMPILE) -DJGATHER_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c
$(BUILD)/%.o: %.cc
	$(COMPILE)

-include $(wildcard $(BUILD)/*.d $(BUILD)/*/*.d)
