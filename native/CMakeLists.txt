# In an app: add_subdirectory(path/to/native), then target_link_libraries(app PRIVATE llmc).
cmake_minimum_required(VERSION 3.21)
project(llmc LANGUAGES C)

option(LLMC_WERROR "Treat warnings as errors" OFF)
option(LLMC_COMPACT "Do not unroll the kernels: slower, but quick to build with a sanitizer" OFF)
option(LLMC_TESTS "Build the tests and the example" OFF)

if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" OR CMAKE_C_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
  message(FATAL_ERROR "llmc's runtime needs GCC or Clang, with POSIX threads. On Windows, use MinGW-w64.")
endif()

add_library(llmc
  src/errors.c src/loader.c src/open.c src/platform.c src/pool.c src/snapshot.c src/step.c
  src/ops/attention.c src/ops/elementwise.c src/ops/linear.c src/ops/ops.c src/ops/recurrent.c src/ops/rows.c
  src/ops/tables.c
  src/kernels/choose.c src/kernels/portable.c)

# The compiler is asked, as in choose.c: a cross build need not set CMAKE_SYSTEM_PROCESSOR.
include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" LLMC_X86_64)
check_symbol_exists(__aarch64__ "" LLMC_AARCH64)
if(LLMC_X86_64)
  target_sources(llmc PRIVATE src/kernels/avx2.c src/kernels/avx512.c)
  set_source_files_properties(src/kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(src/kernels/avx512.c PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512vnni")
  if(MINGW AND CMAKE_C_COMPILER_ID STREQUAL "GNU") # it cannot align the stack for these registers
    target_compile_options(llmc PRIVATE -Wa,-muse-unaligned-vector-move)
  endif()
elseif(LLMC_AARCH64)
  target_sources(llmc PRIVATE src/kernels/dotprod.c)
  set_source_files_properties(src/kernels/dotprod.c PROPERTIES COMPILE_OPTIONS "-march=armv8.2-a+dotprod")
endif()

set_target_properties(llmc PROPERTIES
  C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden DEFINE_SYMBOL LLMC_EXPORTS POSITION_INDEPENDENT_CODE ON)
target_include_directories(llmc PUBLIC include)
# The same bits need each operation to be rounded as it is written.
target_compile_options(llmc PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno)
target_compile_options(llmc PRIVATE -Wall -Wextra -Wpedantic $<$<BOOL:${LLMC_WERROR}>:-Werror>)
# Unoptimized kernels would be unusably slow, so an app's debug build optimizes them too.
target_compile_options(llmc PRIVATE "$<IF:$<BOOL:${LLMC_COMPACT}>,-O1;-DLLMC_COMPACT,-O3>")
find_package(Threads REQUIRED)
target_link_libraries(llmc PRIVATE Threads::Threads m)
if(MINGW AND BUILD_SHARED_LIBS) # otherwise the DLL needs two of MinGW's beside it
  target_link_options(llmc PRIVATE -static)
endif()

install(TARGETS llmc)
install(FILES include/llmc.h TYPE INCLUDE)

if(LLMC_TESTS)
  add_subdirectory(tests)
endif()
