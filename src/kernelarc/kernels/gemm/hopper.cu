// A 16-bit matrix product for Hopper, with its epilogue.
#include "epilogue.cuh"
#include "main_loop.cuh"
