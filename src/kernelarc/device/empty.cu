// Never launched: the driver says how many clusters of it would fit.
__global__ void empty() {}
