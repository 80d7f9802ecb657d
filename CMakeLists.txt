cmake_minimum_required(VERSION 3.18...3.31)
project(lockstep LANGUAGES CXX)

option(LOCKSTEP_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp
  csrc/base/memory.cpp
  csrc/base/thread_pool.cpp
  csrc/kernels/dispatch.cpp
  csrc/kernels/reference.cpp
  csrc/model/attention.cpp
  csrc/model/kv_cache.cpp
  csrc/model/limits.cpp
  csrc/model/linear.cpp
  csrc/model/matrix.cpp
  csrc/model/program.cpp
  csrc/sampler/nucleus.cpp
  csrc/sampler/sampler.cpp)

# Only these files may use more than the baseline instructions; dispatch.cpp guards them.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE csrc/kernels/avx2.cpp csrc/kernels/avx512.cpp)
  set_source_files_properties(csrc/kernels/avx2.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(csrc/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512vnni;-mfma;-mf16c")
endif()

target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE Threads::Threads)
# The first two keep the promise, whatever CXXFLAGS holds: every rounding is the one in the source.
target_compile_options(_native PRIVATE
  -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math
  -Wall -Wextra -Wpedantic -Wshadow -Wfloat-conversion -Wno-unused-function
  $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)

install(TARGETS _native LIBRARY DESTINATION lockstep)
