# Builds the cpu backend's C++ core. `pip install` runs this through scikit-build-core.
cmake_minimum_required(VERSION 3.20)
project(draftline LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(NATIVE kernels/draftline_kernels/cpu/native)
set(DRAFTLINE_OPTIMIZATION -O3 CACHE STRING "Lowered for the sanitizers, whose builds would take long")

# The compiler must not fuse a multiply with an add on its own: it might do so in a loop's body and
# not in its tail, and then a row's bits would depend on where the row stands.
# GCC 12 takes its own AVX-512 headers for uninitialized reads; clang-tidy checks for real ones.
set(FLAGS ${DRAFTLINE_OPTIMIZATION} -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-uninitialized -Wno-maybe-uninitialized)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  ${NATIVE}/isa.cpp ${NATIVE}/kv_cache.cpp ${NATIVE}/matrix.cpp ${NATIVE}/module.cpp ${NATIVE}/moe.cpp
  ${NATIVE}/plan.cpp ${NATIVE}/program.cpp ${NATIVE}/sampler.cpp ${NATIVE}/state_cache.cpp ${NATIVE}/team.cpp)
target_compile_options(_native PRIVATE ${FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT ${NATIVE}/simd/table.cpp)
  target_compile_definitions(${name} PRIVATE DRAFTLINE_TABLE=kernels_${name})
  target_compile_options(${name} PRIVATE ${FLAGS} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Oldest first: of an inline function's copies the linker keeps the first, which must run anywhere.
add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -DDRAFTLINE_AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -DDRAFTLINE_AVX512 -mfma -mavx512f -mavx512bw -mavx512vl -mavx512vnni)
  add_instruction_set(avx512 ${AVX512})
  add_instruction_set(avx512_bf16 ${AVX512} -DDRAFTLINE_BF16 -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
  add_instruction_set(arm_dotprod -DDRAFTLINE_DOTPROD -march=armv8.2-a+dotprod)
  add_instruction_set(arm_i8mm -DDRAFTLINE_DOTPROD -DDRAFTLINE_I8MM -march=armv8.2-a+dotprod+i8mm)
  add_instruction_set(arm_bf16 -DDRAFTLINE_DOTPROD -DDRAFTLINE_I8MM -DDRAFTLINE_BF16 -march=armv8.2-a+dotprod+i8mm+bf16)
endif()

install(TARGETS _native LIBRARY DESTINATION draftline_kernels/cpu)
install(FILES protos/draftline/v1/inference.proto DESTINATION draftline/v1)
