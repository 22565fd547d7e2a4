// A ring of slots in shared memory, each with two barriers and a note from the producer to its consumers.
//
// It comes after ptx.cuh. BARRIERS and NOTES are offsets in bytes, as SLOT is a slot's size.
#pragma once

template <typename Note, int SLOT, int SLOTS, int BARRIERS, int NOTES>
struct NotedRing {
    int slot = 0, parity = 0;

    DEVICE Address rows() const { return shared_memory() + slot * SLOT; }
    DEVICE Address full() const { return shared_memory() + BARRIERS + 16 * slot; }
    DEVICE Address empty() const { return full() + 8; }
    DEVICE Note& note() const { return reinterpret_cast<Note*>(shared_bytes + NOTES)[slot]; }

    DEVICE NotedRing take() {
        const NotedRing taken = *this;
        if (++slot == SLOTS) slot = 0, parity ^= 1;
        return taken;
    }

    DEVICE void await_rows() const { await(full(), parity); }

    DEVICE void await_room() const {
        await(empty(), parity ^ 1);
        __syncwarp();
    }

    DEVICE void release() const {
        if (threadIdx.x % 32 == 0) arrive(empty());
    }
};
