# Copy this folder anywhere, then: cmake -B build -DLLMC_NATIVE=path/to/llmc/native && cmake --build build
cmake_minimum_required(VERSION 3.21)
project(generate LANGUAGES C)

set(LLMC_NATIVE "${CMAKE_CURRENT_SOURCE_DIR}/.." CACHE PATH "llmc's native folder")

add_subdirectory("${LLMC_NATIVE}" llmc)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE llmc)
