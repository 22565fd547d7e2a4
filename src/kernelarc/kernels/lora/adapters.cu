// LoRA's thin products and their gradients. Each kernel reads its wide tensors once. adapters.py says what they are.
#include "strips.cuh"

#define WALKER __global__ __launch_bounds__(THREADS, 1) void
#define FOR_EACH_ADAPTER UNROLL for (int adapter = 0; adapter < ADAPTERS; ++adapter)

template <int ADAPTERS> WALKER down(const __grid_constant__ Arguments given) {
    Walk<1, 0, ADAPTERS> walk(given);
    Weight<DOWN> downs[ADAPTERS];
    Mask masks[ADAPTERS];
    FOR_EACH_ADAPTER downs[adapter].load(walk, adapter), masks[adapter].set_up(walk, adapter);
    walk.run([&] {
        const Tile x = walk.wide(0);
        FOR_EACH_ADAPTER {
            masks[adapter].move_to(walk.row);
            downs[adapter].gather(masks[adapter](x), walk.share(adapter));
        }
    });
}

extern "C" WALKER up_gradients(const __grid_constant__ Arguments given) {
    Walk<1, 1, 1> walk(given);
    Weight<UP> up;
    up.load(walk, walk.tensor);
    walk.run([&] {
        const Tile d_out = walk.wide(0);
        up.gather(d_out, walk.share(0));
        up.add_to_gradient(walk.low(0), d_out);
    });
    up.store_gradient(walk, walk.tensor);
}

DEVICE void add_kept(Sums& sums, Sums terms, const Mask& mask) {
    for_each_element([&](int half, int index) {
        if (mask.keeps(half, index)) sums.at(half, index) += terms.at(half, index);
    });
}

template <int ADAPTERS> WALKER down_gradients(const __grid_constant__ Arguments given) {
    Walk<1, ADAPTERS, 0> walk(given);
    Weight<DOWN> downs[ADAPTERS];
    Mask masks[ADAPTERS];
    FOR_EACH_ADAPTER downs[adapter].load(walk, adapter), masks[adapter].set_up(walk, adapter);
    walk.run([&] {
        const Tile x = walk.wide(0);
        Sums d_x;
        FOR_EACH_ADAPTER {
            masks[adapter].move_to(walk.row);
            add_kept(d_x, downs[adapter].spread(walk.low(adapter)), masks[adapter]);
            downs[adapter].add_to_gradient(walk.low(adapter), masks[adapter](x));
        }
        if (given.outs[0]) walk.store(given.outs[0], walk.row, d_x.tile());
    });
    FOR_EACH_ADAPTER downs[adapter].store_gradient(walk, adapter);
}

// The inside of a gated MLP.

enum { GATE, VALUE, LAST };
enum Activation { silu, gelu_tanh };

struct Activated {
    float value, slope;
};

// Both are `x * sigmoid(inner)`.
template <Activation ACTIVATION> DEVICE Activated activate(float x) {
    const float cubic = 0.0713548163f * x * x * x, inner = ACTIVATION == silu ? x : 1.59576912f * x + cubic;
    const float x_by_inner_slope = ACTIVATION == silu ? x : fminf(fmaxf(inner + 2 * cubic, -3e38f), 3e38f);
    const float sigmoid = reciprocal(1 + power_of_two(-1.44269504f * inner));
    return {x * sigmoid, sigmoid + x_by_inner_slope * sigmoid * (1 - sigmoid)};
}

template <Activation ACTIVATION> WALKER hidden(const __grid_constant__ Arguments given) {
    Walk<2, 2, 1> walk(given);
    Weight<UP> ups[2];
    Weight<DOWN> last;
    Mask mask;
    ups[GATE].load(walk, GATE), ups[VALUE].load(walk, VALUE), last.load(walk, LAST), mask.set_up(walk, 0);
    walk.run([&] {
        Sums gate = ups[GATE].spread(walk.low(GATE), unrounded(walk.wide(GATE)));
        Sums value = ups[VALUE].spread(walk.low(VALUE), unrounded(walk.wide(VALUE)));
        Sums product;
        for_each_element([&](int half, int index) {
            product.at(half, index) = activate<ACTIVATION>(gate.at(half, index)).value * value.at(half, index);
        });
        const Tile tile = product.tile();
        walk.store(given.outs[0], walk.row, tile);
        mask.move_to(walk.row);
        last.gather(mask(tile), walk.share(0));
    });
}

template <Activation ACTIVATION> WALKER hidden_gradients(const __grid_constant__ Arguments given) {
    Walk<3, 3, 2> walk(given);
    Weight<UP> ups[2];
    Weight<DOWN> last;
    Mask mask;
    ups[GATE].load(walk, GATE), ups[VALUE].load(walk, VALUE), last.load(walk, LAST), mask.set_up(walk, 0);
    walk.run([&] {
        Sums gate = ups[GATE].spread(walk.low(GATE), unrounded(walk.wide(GATE)));
        Sums value = ups[VALUE].spread(walk.low(VALUE), unrounded(walk.wide(VALUE)));
        Sums d_product = unrounded(walk.wide(LAST)), product, d_outs[2];
        mask.move_to(walk.row);
        add_kept(d_product, last.spread(walk.low(LAST)), mask);
        for_each_element([&](int half, int index) {
            const Activated activated = activate<ACTIVATION>(gate.at(half, index));
            product.at(half, index) = activated.value * value.at(half, index);
            d_outs[GATE].at(half, index) = d_product.at(half, index) * value.at(half, index) * activated.slope;
            d_outs[VALUE].at(half, index) = d_product.at(half, index) * activated.value;
        });
        UNROLL for (int adapter = GATE; adapter < LAST; ++adapter) {
            const Tile d_out = d_outs[adapter].tile();
            walk.store(given.outs[adapter], walk.row, d_out);
            ups[adapter].gather(d_out, walk.share(adapter));
            ups[adapter].add_to_gradient(walk.low(adapter), d_out);
        }
        last.add_to_gradient(walk.low(LAST), mask(product.tile()));
    });
    ups[GATE].store_gradient(walk, GATE), ups[VALUE].store_gradient(walk, VALUE), last.store_gradient(walk, LAST);
}
