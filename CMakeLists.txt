cmake_minimum_required(VERSION 3.18...3.31)
project(lockstep LANGUAGES CXX)

option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)
option(LOCKSTEP_DIGESTS "Build tests/native/digests.cpp, which needs no Python" OFF)
set(LOCKSTEP_THREAD_POOL csrc/base/thread_pool.cpp CACHE STRING "benchmarks/cores.py has its own")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Threads REQUIRED)

# All but the bindings, so that the module and the digests have the same machine code.
add_library(core OBJECT
  csrc/base/memory.cpp
  csrc/base/rank_group.cpp
  ${LOCKSTEP_THREAD_POOL}
  csrc/cache/kv_cache.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/reference.cpp
  csrc/ops/adapters.cpp
  csrc/ops/attention.cpp
  csrc/ops/attention_plan.cpp
  csrc/ops/convolution.cpp
  csrc/ops/experts.cpp
  csrc/ops/gguf_blocks.cpp
  csrc/ops/indexer.cpp
  csrc/ops/limits.cpp
  csrc/ops/linear.cpp
  csrc/ops/matrix.cpp
  csrc/ops/program.cpp
  csrc/ops/program_images.cpp
  csrc/ops/program_rows.cpp
  csrc/ops/quantize.cpp
  csrc/ops/resize.cpp
  csrc/ops/rotary.cpp
  csrc/ops/scan.cpp
  csrc/ops/step.cpp
  csrc/sampler/nucleus.cpp
  csrc/sampler/sampler.cpp)

# Only these files may use more than the baseline instructions; dispatch.cpp guards them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(vector_kernels csrc/kernels/avx512.cpp csrc/kernels/avx512bw.cpp csrc/kernels/avx2.cpp
    csrc/kernels/avx_vnni.cpp)
  set(emulated tests/native/emulated.cpp)
  set_source_files_properties(
    csrc/kernels/avx2.cpp csrc/kernels/avx_vnni.cpp ${emulated} PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/kernels/avx512bw.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mfma;-mf16c")
  set_source_files_properties(csrc/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni;-mfma;-mf16c")
else()
  set(vector_kernels csrc/kernels/neon.cpp)
  set_source_files_properties(csrc/kernels/neon.cpp PROPERTIES
    COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

# For scripts/test-sanitizers. These checks keep every vector in memory, and take minutes to compile.
set(costly_checks -fno-sanitize=alignment,null,object-size,pointer-overflow,vptr
  -fno-sanitize-address-use-after-scope)
set_property(SOURCE ${vector_kernels} ${emulated}
  APPEND PROPERTY COMPILE_OPTIONS "$<$<CONFIG:Sanitize>:${costly_checks}>")

target_sources(core PRIVATE ${vector_kernels})
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)
# The first two keep the promise, whatever CXXFLAGS holds: every rounding is the one in the source.
target_compile_options(core PUBLIC
  -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
  -fno-stack-protector -ffunction-sections -fdata-sections
  -Wall -Wextra -Wpedantic -Wshadow -Wfloat-conversion -Wno-unused-function
  $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)

if(LOCKSTEP_DIGESTS)
  add_executable(digests tests/native/digests.cpp ${emulated})
  target_link_libraries(digests PRIVATE core)
endif()

if(SKBUILD OR NOT LOCKSTEP_DIGESTS)
  find_package(Python 3.11 REQUIRED
    COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION lockstep)
endif()
