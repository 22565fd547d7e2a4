// The library headers that the emulator includes. They take longer to compile than most kernels, so they are precompiled.
#undef _FORTIFY_SOURCE  // as in hopper.h
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <set>
#include <vector>
