// Stands in for <nv/target>, which CUDA's 16-bit types include and its runtime wheel lacks. They take the host's path.
#pragma once
#define EMULATED_BLOCK(...) { __VA_ARGS__ }
#define NV_IF_ELSE_TARGET(condition, on_device, ...) EMULATED_BLOCK(__VA_ARGS__)
