// The state behind the stand-in libcuda.
#pragma once

#include <cuda.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "doubles/libcuda/standin.hpp"

/// A stream has reached a place once it has run that many steps.
struct Place {
    CUstream stream = nullptr;
    std::uint64_t steps = 0;
};

struct CUstream_st {
    struct Step {
        std::function<void()> work;
        unsigned delay;  // queries that must pass with it at the front
        std::vector<Place> after;
    };
    CUcontext context = nullptr;
    bool blocking = true;
    std::deque<Step> pending;
    std::uint64_t done = 0;

    Place end() { return {this, done + pending.size()}; }
};

struct CUevent_st {
    CUcontext context;
    Place place;
};

struct CUctx_st {
    int device = 0;
    bool active = false;
    unsigned long long id = 0;
    CUstream_st default_stream;
};

namespace standin {

struct Range {
    std::size_t size;
    CUcontext context;
};

/// Ranges by their first address.
class Ranges : public std::map<CUdeviceptr, Range> {
  public:
    /// The one that overlaps [address, address + size), or end().
    iterator touching(CUdeviceptr address, std::size_t size = 1);
    bool holds(CUdeviceptr address, std::size_t size);
};

struct Machine {
    Machine();

    /// Where the bytes of a device address really are; other addresses stand for themselves.
    [[nodiscard]] void* backing(CUdeviceptr address) const;
    [[nodiscard]] bool is_device(CUdeviceptr address) const;

    /// Null and CU_STREAM_LEGACY stand for the current context's default stream.
    static CUstream resolve(CUstream stream);
    void enqueue(CUstream stream, CUstream_st::Step step);
    /// Lets a moment pass on every stream.
    void tick();
    void run_until(Place place);
    void run_all();

    std::mutex mutex;
    bool initialised = false;
    std::array<CUctx_st, 2> contexts;
    // The driver owns these until their context ends.
    std::vector<CUstream> streams;
    std::set<CUevent> events;
    CUdeviceptr arena = 0;
    std::byte* shadow = nullptr;
    Ranges allocations;
    Ranges pinned;
    std::uint64_t in_flight = 0;
    StandinCounts counts{};
    std::map<std::string, unsigned, std::less<>> calls_until_failure;
};

inline constexpr std::size_t arena_size = std::size_t{64} << 30U;

Machine& machine();
/// The calling thread's stack of contexts, and its top.
std::vector<CUcontext>& context_stack();
CUcontext current();

enum class Needs : std::uint8_t { nothing, init, context };

/// Runs the body of a driver call under the lock, unless it has to fail first.
CUresult enter(const char* function, Needs needs, const std::function<CUresult(Machine&)>& body);

}  // namespace standin
