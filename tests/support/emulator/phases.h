// Barriers in shared memory that count arrivals and bytes.
#pragma once

struct Phases {
    int bytes;
    unsigned arrivals : 15, missing : 15, parity : 1;

    void count(int more_bytes, int arrived) {
        ++emulator::events, bytes += more_bytes, missing -= arrived;
        if (!missing && !bytes) missing = arrivals, parity ^= 1;
    }
};

inline Phases& phases(Address barrier) { return *reinterpret_cast<Phases*>(shared_bytes + barrier); }
inline void init_barrier(Address barrier, unsigned arrivals) { phases(barrier) = {0, arrivals, arrivals, 0}; }
inline void expect_bytes(Address barrier, int bytes) { phases(barrier).count(bytes, 1); }
inline void arrive(Address barrier) { phases(barrier).count(0, 1); }
inline void await(Address barrier, int parity) {
    while (const_cast<volatile Phases&>(phases(barrier)).parity == parity) emulator::pause();
}
