// What the MPI tests share. Every rank runs every test; those for two use ranks 0 and 1.
#pragma once

#include <gtest/gtest.h>
#include <mpi.h>

#include <thread>
#include <vector>

#include "bench/buffer.hpp"
#include "bench/variables.hpp"

namespace vrdma::test {

using bench::Buffer;
using bench::Place;
using bench::read_variable;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;
inline constexpr Place host = Place::host;

int rank();
int ranks();
/// The lane that the run is meant to use, from VRDMA_TEST_LANE. It can be none or any.
std::string lane();
/// Whether pml/vrdma runs the job, and not ob1.
bool under_own_pml();
/// A btl_vrdma_ parameter that is a size.
std::size_t parameter(const std::string& name);
/// A line of the status of this process's thread of that name. Empty if there is no such thread.
std::string thread_status(const std::string& thread, const std::string& field);
/// Each size at which the path changes, less one, itself and plus one.
std::vector<std::size_t> sizes_around_thresholds();

using Send = decltype(&MPI_Send);

/// Sends `size` bytes from rank 0 to rank 1, at an odd address on each side, and checks them and
/// the bytes around them.
void check_message(Place from, Place to, std::size_t size, Send send = MPI_Send);
/// The same, with gaps in the data on either side or both.
void check_strided(Place from, Place to, bool gaps_in_source, bool gaps_in_target);
/// The same, with a buffer attached for MPI_Bsend.
void check_buffered(Place from, Place to);
/// Receives that are too short, posted before their message comes and after. Not under ob1.
void check_truncation(Place from, Place to);
/// Each rank sends `count` messages to each, itself included, all in flight at once.
void check_all_to_all(Place from, Place to, int count, std::size_t largest);

/// Seeded calls of every collective in every form, with some buffers on the GPU if there is one.
void check_collectives(bool has_gpu);

/// Waits, outside MPI, for far longer than it could take.
template <typename Done>
bool comes_about(Done done) {
    for (int naps = 0; !done(); ++naps) {
        if (naps == 5000) {
            return false;
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    return true;
}

/// Pairs of ranks start a long exchange, which must end before either calls MPI again.
void check_overlap(Place place, bool has_gaps);

inline void send(const void* data, std::size_t size, int to, int tag = 0) {
    MPI_Send(data, static_cast<int>(size), MPI_BYTE, to, tag, MPI_COMM_WORLD);
}

inline void receive(void* data, std::size_t size, int from, int tag = 0) {
    MPI_Recv(data, static_cast<int>(size), MPI_BYTE, from, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/// Rank 0 sends and rank 1 receives.
inline void pass(void* data, std::size_t size) {
    if (rank() == 0) {
        send(data, size, 1);
    } else if (rank() == 1) {
        receive(data, size, 0);
    }
}

}  // namespace vrdma::test
