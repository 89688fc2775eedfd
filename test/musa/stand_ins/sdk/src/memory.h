// Device memory that shows mistakes. Callers hold the runtime's lock.
#pragma once

#include <string>

namespace emulator {

// A NaN in every floating-point type.
constexpr unsigned char kPoison = 0xff;

// Null if there is not that much.
void* allocate(size_t bytes);

// These two describe a write just outside an allocation, or return nothing if there was none.
std::string release(void* pointer);
std::string find_stray_write();

// Where an address lies, relative to the nearest allocation.
std::string describe(const void* address);

// Decides at which end later allocations meet their guard page.
void seed_placement(unsigned seed);

}  // namespace emulator
