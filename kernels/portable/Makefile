# Checks the CPU kernels for platforms that are not at hand, from x86-64 Linux.
BUILD := ../../build/portable
ZIG ?= zig
XLA_INCLUDE ?= $(error Set XLA_INCLUDE to jaxlib's folder of headers)

.PHONY: macos arm
.SECONDARY:
.DELETE_ON_ERROR:

# macOS: Clang's front end reads each file with libc++ and Apple's headers. It makes no code.
SOURCES := $(patsubst ../cpu/%,%,$(wildcard ../cpu/*.cc ../cpu/*/*.cc))
LOOPS := $(filter %loops.cc,$(SOURCES))
HEADERS := $(wildcard ../*.h ../cpu/*/*.h)
VARIANTS ?= arm64 x86_64 avx2 avx512

arm64 := -target aarch64-macos
x86_64 := -target x86_64-macos
avx2 := $(x86_64) -DJGATHER_AVX2 -mavx2 -mf16c -mfma
avx512 := $(x86_64) -DJGATHER_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c
# zig expects an object file unless it is asked to preprocess, so the real action goes straight to Clang.
FRONT_END = $(ZIG) c++ -std=c++17 -I../cpu -isystem $(XLA_INCLUDE) -Wno-bitwise-conditional-parentheses -E

define macos_variant
macos: $(patsubst %,$(BUILD)/$1/%.checked,$(if $(filter avx%,$1),$(LOOPS),$(SOURCES)))

$(BUILD)/$1/prefix.pch: prefix.h $(HEADERS)
	@mkdir -p $$(@D)
	@$$(FRONT_END) $($1) -Xclang -emit-pch -fpch-instantiate-templates -x c++ $$< -o $$@

$(BUILD)/$1/%.checked: ../cpu/% $(BUILD)/$1/prefix.pch
	@$$(FRONT_END) $($1) -Xclang -fsyntax-only -include-pch $(BUILD)/$1/prefix.pch $$<
	@mkdir -p $$(@D) && touch $$@
endef
$(foreach variant,$(VARIANTS),$(eval $(call macos_variant,$(variant))))

macos:
	@echo "Clang accepts the CPU kernels for macOS: $(VARIANTS)"

# Arm Linux: the sanitizers' drivers run under QEMU, optimised as in a release, and must give x86-64's bits.
DIGESTS = $(MAKE) -C ../sanitize digests SANITIZERS=

arm:
	+$(DIGESTS) BUILD=$(BUILD)/linux-x86_64 OPTIMIZE=-Og
	+$(DIGESTS) BUILD=$(BUILD)/linux-arm64 OPTIMIZE=-O3 CXX=aarch64-linux-gnu-g++ \
	  EMULATOR="qemu-aarch64 -L /usr/aarch64-linux-gnu"
	@cd $(BUILD)/linux-x86_64 && for digests in *.digests; do \
	  diff $$digests ../linux-arm64/$$digests || exit; \
	  echo "$${digests%.*}: $$(grep -c '^call' $$digests) results have the same bits on Arm" || exit; \
	done
